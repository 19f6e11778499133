"""Tokens are shown as text by the captured model's own tokenizer, if that is on this machine."""

import os
from types import SimpleNamespace

import tokenizers
import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, recorded
from tests.support.models import llama, prompt


def save_tokenizer(folder):
    folder.mkdir(parents=True)
    words = tokenizers.models.WordLevel({f"<b>{at}": at for at in range(1000)}, "<b>0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))


def loaded_from(name, dtype=torch.float32):
    model = llama(dtype=dtype, layers=1)
    model.config = SimpleNamespace(name_or_path=str(name))
    return model


def two_runs(folder, name):
    return [recorded(folder, loaded_from(name, dtype), prompt()) for dtype in (torch.float32, torch.bfloat16)]


def assert_as_text(worst):
    assert worst
    assert [each.next_text for each in worst] == [f"<b>{each.next_id}" for each in worst]


def test_a_relative_folder_is_found_from_elsewhere_and_whole_prompts_stay_ids(tmp_path, monkeypatch):
    save_tokenizer(tmp_path / "checkpoint")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(tmp_path)
        captures = two_runs(tmp_path, "checkpoint")
    assert_as_text((report := compared(*captures)).outputs.worst)
    assert [row.decoded_text for each in report.records[2:5:2] for row in each.rows] == [None, None]


def test_a_hub_id_is_found_in_the_cache_and_a_reference_gives_its_own(tmp_path, monkeypatch):
    save_tokenizer((cached := tmp_path / "hub/models--team--tiny") / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    assert_as_text(compared(*two_runs(tmp_path, "team/tiny")).outputs.worst)
    nameless = recorded(tmp_path, llama(dtype=torch.bfloat16, layers=1), prompt())
    *_, summary = replay(nameless, loaded_from("team/tiny"), Options())
    assert_as_text(summary.outputs.worst)


def test_a_name_that_leads_to_no_tokenizer_leaves_ids(tmp_path):
    for name in ("broken", "pipe"):
        (tmp_path / name).mkdir()
    (tmp_path / "broken/tokenizer.json").write_text("{")
    os.mkfifo(tmp_path / "pipe/tokenizer.json")
    for name in (tmp_path / "broken", tmp_path / "pipe", "team/absent", "x" * 5000):
        assert {each.next_text for each in compared(*two_runs(tmp_path, name)).outputs.worst} == {None}


def test_the_controllers_report_has_the_texts_as_text(tmp_path, controller):
    save_tokenizer(folder := tmp_path / "checkpoint")
    jobs = []
    for dtype in (torch.float32, torch.bfloat16):
        job = controller.attach(model := loaded_from(folder, dtype))
        with controller.client.capture(job=job):
            model(prompt())
        jobs.append(job)
    summary = controller.client.compare(*jobs)
    worst = summary.outputs["worst"][0]
    page = controller.http.get(f"/compare/{summary.id}/report.html").text
    assert (worst["next_text"], f"&lt;b&gt;{worst['next_id']}" in page) == (f"<b>{worst['next_id']}", True)

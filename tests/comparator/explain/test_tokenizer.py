"""Tokens are shown as text by the captured model's own tokenizer, which a capture with logits carries."""

import io
import os
import shutil
from types import SimpleNamespace

import pytest
import tokenizers
import torch

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.explain.tokenizer import own_decoder
from dumpd.comparator.model.options import Options
from dumpd.store import archive
from dumpd.store.format.tokenizer import TOKENIZER_FILE, Vocabulary, packed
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
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(tmp_path)
        captures = two_runs(tmp_path, "checkpoint")
    save_tokenizer(tmp_path / "checkpoint")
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


def test_only_a_capture_with_logits_and_room_carries_it_and_a_damaged_copy_leaves_ids(tmp_path):
    save_tokenizer(folder := tmp_path / "checkpoint")
    captures = two_runs(tmp_path, folder)
    stored = sum(file.stat().st_size for file in captures[0].path.rglob("*.safetensors"))
    for settings in ({"filter": "layer_id == 0"}, {"mode": "stats"}, {"max_bytes": stored + 1000}):
        assert not list(recorded(tmp_path, loaded_from(folder), prompt(), settings=settings).path.rglob(TOKENIZER_FILE))
    shutil.rmtree(folder)
    assert_as_text(compared(*captures).outputs.worst)
    for capture in captures:
        (copy,) = capture.path.rglob(TOKENIZER_FILE)
        copy.write_bytes(copy.read_bytes()[:100])
    report = compared(*captures)
    assert (report.verdict, {each.next_text for each in report.outputs.worst}) == ("match", {None})


def test_a_copy_travels_in_an_archive_and_a_huge_one_does_no_harm(tmp_path):
    save_tokenizer(folder := tmp_path / "checkpoint")
    baseline, target = two_runs(tmp_path, folder)
    shutil.rmtree(folder)
    next(baseline.path.rglob(TOKENIZER_FILE)).unlink()
    archive.unpack(io.BytesIO(b"".join(archive.pack(target.path))).read, tmp_path / "copy", 2**30, tmp_path)
    assert_as_text(compared(baseline, target := dumpd.load(tmp_path / "copy")).outputs.worst)

    def spelled(vocab):
        next(target.path.rglob(TOKENIZER_FILE)).write_bytes(packed(b'{"model": {"vocab": %b}}' % vocab))
        return (decode := own_decoder(target)) and decode([0])

    assert spelled(b'{"%b": 0}' % (b"x" * 2**20)) == "x" * 256
    assert spelled(b'[["x", 0]%b]' % (b',["",0]' * 2**20)) is None


@pytest.mark.parametrize(
    "kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer", "SentencePieceUnigramTokenizer"]
)
def test_tokens_are_spelled_as_their_own_library_spells_them(kind):
    text, tokenizer = "Grüße aus Köln, 東京 und wieder Köln", getattr(tokenizers, kind)()
    tokenizer.train_from_iterator([text], vocab_size=300, show_progress=False, special_tokens=["<|é|>"])
    ids, vocabulary = tokenizer.encode(text).ids, Vocabulary(tokenizer.to_str().encode())
    assert vocabulary.decode(ids).lstrip() == tokenizer.decode(ids) == text
    assert vocabulary.decode([tokenizer.token_to_id("<|é|>"), 10**6]) == "<|é|>"


def test_a_controller_without_the_model_has_the_texts_as_text_from_a_spool(tmp_path, controller, monkeypatch):
    monkeypatch.setenv("DUMPD_SPOOL", "1")
    monkeypatch.setenv("DUMPD_DIR", str(tmp_path))
    save_tokenizer(folder := tmp_path / "checkpoint")
    jobs = []
    for dtype in (torch.float32, torch.bfloat16):
        job = controller.attach(model := loaded_from(folder, dtype))
        with controller.client.capture(job=job):
            model(prompt())
        jobs.append(job)
    shutil.rmtree(folder)
    summary = controller.client.compare(*jobs)
    worst = summary.outputs["worst"][0]
    page = controller.http.get(f"/compare/{summary.id}/report.html").text
    assert (worst["next_text"], f"&lt;b&gt;{worst['next_id']}" in page) == (f"<b>{worst['next_id']}", True)

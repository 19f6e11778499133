import pytest
import torch

import dumpd
from tests.support.captures import dumped, recorded
from tests.support.models import Function, llama, mlp, prompt


def test_manual_steps_and_a_step_left_open(tmp_path):
    model = mlp()
    with dumpd.record(tmp_path, model, auto_step=False):
        model(torch.ones(4))
        model(torch.ones(4))
        dumpd.step()
        model(torch.ones(4))

    capture = dumpd.load(tmp_path)
    assert [(tags["step"], tags["call"]) for tags in capture.tags("output")] == [(0, 0), (0, 1), (1, 0)]
    assert capture.status == "complete"


def test_what_follows_a_forward_pass_belongs_to_its_step(tmp_path):
    model = mlp()
    with dumpd.record(tmp_path, model):
        for step in range(2):
            model(torch.ones(4))
            dumpd.dump("sampled", step)
    assert [dumpd.load(tmp_path).tensor("sampled", step=step) for step in (0, 1)] == [0, 1]


def test_steps_and_the_step_tag(tmp_path):
    model = Function(lambda x: x)
    with dumpd.record(tmp_path, model, steps=4, filter="step % 2 == 1"):
        for step in range(9):
            model(torch.tensor(float(step)))

    capture = dumpd.load(tmp_path)
    assert (capture.steps, [tags["step"] for tags in capture.tags("output")]) == (4, [1, 3])


def test_it_waits_for_the_disk_when_the_queue_is_small(tmp_path, monkeypatch):
    roomy = recorded(tmp_path, llama(), prompt())
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", "2000")
    tight = recorded(tmp_path, llama(), prompt())
    assert (tight.status, tight.names()) == ("complete", roomy.names())


def test_max_bytes_stops_it_and_counts_what_did_not_fit(tmp_path):
    capture = recorded(tmp_path, llama(), prompt(), settings={"max_bytes": 20_000})
    assert "max_bytes" in capture.problems[0]
    assert 0 < len(capture.names()) < 20


def test_stopping_at_a_limit_is_logged(tmp_path, caplog):
    recorded(tmp_path, mlp(), torch.ones(4), settings={"max_seconds": 1e-9})
    assert "Stopped after 0 steps, on reaching max_seconds" in caplog.text


def test_an_existing_capture_is_never_overwritten(tmp_path):
    folder = dumped(tmp_path, {"x": 1}).path
    with pytest.raises(dumpd.DumpdError, match="never overwrites"), dumpd.record(folder):
        pass
    assert dumpd.load(folder).tensor("x") == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"filtre": "x"}, "Did you mean 'filter'"), ({"filter": "1 +"}, "filter"), ({"steps": 0}, "0")],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, cause):
    with pytest.raises(dumpd.DumpdError, match=cause), dumpd.record(tmp_path / "new", mlp(), **settings):
        pass
    assert not (tmp_path / "new").exists()


def test_a_controllers_capture_is_not_added_to(tmp_path):
    (tmp_path / "capture.json").touch()
    with pytest.raises(dumpd.DumpdError, match="that a controller made"), dumpd.record(tmp_path):
        pass


def test_a_path_that_cannot_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(dumpd.DumpdError, match="Cannot write"), dumpd.record(tmp_path / "file" / "x"):
        pass

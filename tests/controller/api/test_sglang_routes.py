import json

import httpx
import pytest
import torch
from torch import nn

import dumpd
from tests.support.models import Function, mlp
from tests.support.processes import Controller, wait_until
from tests.support.servers import serve


def post(controller, method, status=200, **body):
    """With the Content-Type that `curl -d` sends."""
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = controller.http.post(f"/dumper/{method}", content=json.dumps(body), headers=headers)
    assert answer.status_code == status, answer.text
    return answer.json() if status == 200 else answer.json()["detail"]


def small_model():
    def attend(x):
        dumpd.dump("scores", x, layer_id=1)
        return x + 1, None

    layers = nn.ModuleList([nn.Linear(4, 4), Function(attend)])
    return Function(lambda x: layers[1](layers[0](x))[0], layers=layers)


def captured(controller, model, job, **body):
    [item] = post(controller, "configure", job=job, enable=True, **body)
    model(torch.ones(4))
    assert post(controller, "configure", job=job, enable=False) == [{}]
    return controller.finished(item["capture"])


def test_a_script_gets_one_item_for_each_rank(controller, servers):
    job, ranks = servers.replica(controller)
    items = post(controller, "configure", job=job, enable=True, exp_name="run", filter="layer_id=[0-3]")
    assert [item["folder"] for item in items] == [str(controller.folder / job / "run")] * 2
    serve(ranks, 1, 2, 3)
    assert [(item["step"], item["config"]["enable"]) for item in post(controller, "get_state", job=job)] == [
        (3, True)
    ] * 2

    post(controller, "configure", job=job, enable=False)
    first, second = post(controller, "get_state", job=job)
    config = first["config"]
    assert (set(first), first["step"], config["filter"]) == ({"config", "dump_index", "step"}, 3, "layer_id=[0-3]")
    assert dumpd.load(f"{config['dir']}/{config['exp_name']}").status == "complete"
    assert first["dump_index"] + second["dump_index"] == controller.client.get_capture(job).tensors > 0
    assert post(controller, "configure", job=job, **config)[0]["warnings"][0].startswith(f"{job}/run is kept")

    assert post(controller, "reset", job=job) == [{}, {}]
    assert {(item["step"], item["config"]["filter"]) for item in post(controller, "get_state", job=job)} == {(0, None)}


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ({"filter": "name == 'non_intrusive__layers.0.inputs.0'"}, {"layers.0.input.0"}),
        ({"filter": r"search('layers.\d.output$', name)"}, {"layers.0.output", "layers.1.output.0"}),
        ({"filter": "'inputs' in name and layer_id is None"}, {"input.0"}),
        ({"filter": "not name.startswith('non_intrusive__')"}, {"scores"}),
        ({"filter": "name.endswith(('ores', '0.output')) and recompute_status != 'x'"}, {"scores", "layers.0.output"}),
        ({"filter": "name=non_intrusive__output"}, {"output"}),
        ({"filter": "layer_id=[1-3]", "non_intrusive_mode": "core"}, {"scores"}),
        ({"non_intrusive_mode": "off"}, {"scores"}),
        ({"enable_value": False, "enable_model_value": True}, {"layers.0.weight", "layers.0.bias"}),
        ({"filter": "match('param__.*bias', name)", "enable_model_value": True}, {"layers.0.bias"}),
    ],
)
def test_keys_select_what_they_do_in_sglang(controller, body, names):
    job = controller.attach(model := small_model())
    capture = captured(controller, model, job, **body)
    assert (set(capture.names()), capture.status) == (names, "complete")
    assert body.items() <= post(controller, "get_state", job=job)[0]["config"].items()


def test_a_key_left_out_keeps_its_value(controller):
    job = controller.attach(model := small_model())
    post(controller, "configure", job=job, filter="search('''s|\"''', name)  # a comment")
    post(controller, "configure", job=job, non_intrusive_mode="core")
    post(controller, "configure", job=job, exp_name="later")
    assert captured(controller, model, job).names() == ["scores"]
    assert controller.job(job).capture == f"{job}/later"
    assert "layers.0.output" in captured(controller, model, job, non_intrusive_mode="all").names()

    controller.client.configure(job=job, filter='name == "layers.0.output"')
    assert "uses dumpd's names" in post(controller, "configure", 409, job=job, enable_value=False)
    assert captured(controller, model, job, exp_name="native").names() == ["layers.0.output"]


@pytest.mark.parametrize(("key", "params"), [("enable_grad", False), ("enable_model_grad", True)])
def test_the_gradient_keys(controller, key, params):
    job = controller.attach(mlp())
    post(controller, "configure", job=job, **{key: True})
    config, settings = post(controller, "get_state", job=job)[0]["config"], controller.job(job).settings
    assert (settings["grads"], settings["params"]) == (True, params)
    assert [each for each in ("enable_grad", "enable_model_value", "enable_model_grad") if config[each]] == [key]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"source_patcher_config": "patches.yaml"}, "dumpd run --patches"),
        ({"enable_output_console": True}, "dumpd show"),
        ({"enable_output_file": False}, "always stored"),
        ({"grafter_enable": True}, "never changes"),
        ({"exp_nam": "a"}, "Did you mean 'exp_name'?"),
        ({"exp_name": "../a"}, "names one folder"),
        ({"non_intrusive_mode": "some"}, "'off', 'core' or 'all'"),
        ({"filter": "name.upper()"}, "is not allowed"),
        ({"dir": ".."}, "outside the controller's folder"),
        ({"dir": "\0"}, "'dir' cannot be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(controller, body, words):
    job = controller.attach(mlp())
    assert words in post(controller, "configure", 400, job=job, enable=True, **body)
    assert not controller.job(job).enabled


def test_an_unknown_method(controller):
    assert "Did you mean 'get_state'?" in post(controller, "getstate", 400)


def test_dir_stays_under_the_controllers_folder(controller, tmp_path):
    job = controller.attach(mlp())
    (link := controller.folder / f"{job}-link").symlink_to(tmp_path)
    for outside in (tmp_path, link / "below", f"{controller.folder}-sibling"):
        assert "outside" in post(controller, "configure", 400, job=job, dir=str(outside))
    link.unlink()
    assert post(controller, "configure", job=job, dir=str(controller.folder / job)) == [{}]
    [item] = post(controller, "configure", job=job, dir=str(controller.folder / "mine"), exp_name="a")
    assert f"lands in {controller.folder / job / 'a'}," in item["warnings"][0]


def test_cleanup_previous_replaces_only_its_own_unpinned_capture(controller):
    job = controller.attach(model := small_model())
    again = {"job": job, "exp_name": "a", "cleanup_previous": True}
    captured(controller, model, job)
    captured(controller, model, job, exp_name="a")
    assert "already used" in post(controller, "configure", 409, job=job, enable=True, exp_name="a")
    controller.client.pin(f"{job}/a")
    assert "pinned" in post(controller, "configure", 409, enable=True, **again)
    controller.client.unpin(f"{job}/a")
    for folder in (controller.folder / job / "a", *controller.folder.glob(f"{job}/a/*.rank0")):
        (notes := folder / "notes.txt").touch()
        assert "notes.txt" in post(controller, "configure", 409, enable=True, **again)
        notes.unlink()
    with dumpd.record(controller.folder / job / "mine", other := mlp()):
        other(torch.ones(4))
    assert "did not make" in post(controller, "configure", 409, **{**again, "exp_name": "mine"})

    post(controller, "configure", enable=True, non_intrusive_mode="core", **again)
    model(torch.ones(4))
    assert "still recording" in post(controller, "configure", 409, filter="layer_id == 1", **again)
    post(controller, "configure", enable=False, **again)
    assert controller.finished(f"{job}/a").names() == ["scores"]
    assert {each.id for each in controller.client.captures(job=job)} == {
        f"{job}/{name}" for name in ("c1", "a", "mine")
    }


def test_the_token_and_the_audit_log(tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_TOKEN", token := "a-long-enough-secret-for-this-test")
    with Controller(tmp_path, DUMPD_TOKEN=token) as controller:
        controller.attach(mlp())
        assert httpx.post(f"{controller.url}/dumper/get_state", trust_env=False).status_code == 401
        post(controller, "configure", exp_name="a")
        assert controller.http.post("/dumper/reset").json() == [{}]
        audit = tmp_path / ".dumpd" / "audit.log"
        entry = json.loads(wait_until(lambda: audit.exists() and audit.read_text().splitlines())[0])
        assert (entry["path"], entry["body"]) == ("/dumper/configure", {"exp_name": "a"})

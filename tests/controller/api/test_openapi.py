"""Schemathesis sends every route what its spec allows and what it forbids, with a live job and a real capture."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.models import mlp
from tests.support.processes import Controller

pytestmark = [pytest.mark.fuzz, pytest.mark.timeout(900)]


@pytest.mark.parametrize("names", ["made up", "real"])
def test_no_request_gets_a_server_error(tmp_path, pytestconfig, names):
    with Controller(tmp_path / "dumps", log=tmp_path / "log") as controller:
        controller.attach(model := mlp(), "job")
        for name in ("earlier", "kept"):
            with controller.client.capture(name=name):
                model(torch.ones(4))
        comparison = controller.client.compare("job/earlier", "job/kept").id
        controller.client.pin("job/kept")
        real = {"path.job": "job", "path.name": "kept", "path.id": comparison, "query.wait": 0}
        real |= {"query.job": "job"}
        real |= {"body.baseline": "job/earlier", "body.target": "job/kept"}
        # A capture that the fuzzer has started would hold an answer for as long as `wait` says.
        fixed = real if names == "real" else {"query.wait": 0}
        lines = (f"{json.dumps(key)} = {json.dumps(value)}" for key, value in fixed.items())
        (tmp_path / "schemathesis.toml").write_text("\n".join(["[parameters]", *lines]))

        flags = "--checks not_a_server_error --mode all --seed 1 --generation-database none"
        flags += f" --max-examples {5 if pytestconfig.getoption('--short') else 50}"
        flags += " --exclude-method DELETE" if names == "real" else ""
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{controller.url}/openapi.json"]
        done = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in controller.log.read_text()
        assert controller.logged("job/c1 started")


def test_every_reference_in_the_spec_can_be_followed(controller):
    """Schemathesis leaves out what it cannot follow, and passes."""
    spec = controller.http.get("/openapi.json")
    known = {f"#/components/schemas/{name}" for name in spec.json()["components"]["schemas"]}
    assert set() < set(re.findall(r'"\$ref": ?"(.*?)"', spec.text)) <= known

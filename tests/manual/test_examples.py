"""Runs the manual's examples as they are printed, on a network of their own, since they use the default ports."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dumpd
from tests.support.hosts import Host
from tests.support.models import prompt
from tests.support.processes import ROOT
from tests.support.served_models import save_model

pytestmark = pytest.mark.models


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text(), re.S | re.M)
    return [(language, code) for language, code in found if language in languages]


def block(page, language, telling):
    return next(each for each in blocks(page, language) if telling in each[1])


def in_shell(examples, folder):
    script = "".join(f"python <<'PYTHON'\n{code}PYTHON\n" if kind == "python" else code for kind, code in examples)
    (folder / "examples").symlink_to(ROOT / "examples")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DUMPD_") and "PROXY" not in name.upper()
    }
    environment = kept | {"PATH": f"{Path(sys.executable).parent}:{kept['PATH']}", "DUMPD_MIN_FREE_BYTES": "1MiB"}
    with Host() as host, host.network(), (folder / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen(["bash", "-c", script], cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            shell.wait(500)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "output").read_text()
    assert "Traceback" not in printed, printed
    return " ".join(printed.split())


def test_the_tutorial_prints_what_it_says_and_the_readme_finds_its_bug(tmp_path):
    *tutorial, stopping = blocks("docs/tutorial.md", "sh", "python")
    readme = block("README.md", "sh", "7460/compare")[1].replace("# send both jobs the same request", "ask; ask; ask")
    output = in_shell([*tutorial, ("sh", f"echo README\n{readme}"), stopping], tmp_path)
    printed, _, by_readme = output.partition(" README ")

    shown = " ... ".join(text for _, text in blocks("docs/tutorial.md", "text"))
    for piece in shown.split("..."):
        _, found, printed = printed.partition(" ".join(piece.split()))
        assert found, piece
    assert "layers.2.attention" in (tmp_path / "report.html").read_text()
    assert '"module":"layers.2.attention"' in by_readme
    assert "diverged at layers.2.attention" in by_readme


def test_the_readme_probes_two_servers(tmp_path):
    probing = blocks("README.md", "sh")[0]
    save_model(tmp_path / re.search(r"model=(\S+)", probing[1])[1], "llama")  # That folder stands for the hub.

    assert "match: " in in_shell([probing], tmp_path)


def test_the_readme_captures_a_live_model(tmp_path):
    start = block("README.md", "sh", "cat > serve.py")[1]
    printed = in_shell([("sh", start[start.index("dumpd serve") :])], tmp_path)

    assert "default/c1: complete" in printed
    assert dumpd.load(tmp_path / "dumps/default/c1").names() == ["0.input.0", "0.output", "1.input.0", "1.output"]


def test_the_capture_guide_records_and_reads_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = [code for _, code in blocks("docs/capture.md", "python")]
    recording, reading = (next(code for code in examples if call in code) for call in ("dumpd.record(", "dumpd.load("))
    exec(recording + reading, {})

    assert capsys.readouterr().out.splitlines() == re.findall(r"print.*  # (.*)", reading)


def test_the_readme_records_and_replays_with_no_controller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).eval()
    exec(blocks("README.md", "python")[0][1], {"dumpd": dumpd, "model": model, "input_ids": prompt()})
    Path("dumps/baseline").rename("dumps/canary")
    replay = block("README.md", "sh", "dumpd replay")
    model.save_pretrained(re.search(r"--reference (\S+)", replay[1])[1])  # A folder of that name stands for the hub.

    assert "match: " in in_shell([replay], tmp_path)


@pytest.fixture
def olmo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.Olmo2ForCausalLM(transformers.Olmo2Config(vocab_size=64, eos_token_id=None, **sizes)).eval()


def test_the_guide_to_saved_arrays_finds_the_wrong_layer(olmo):
    def run_port(ids):
        hidden = []
        olmo.model.layers[1].mlp.act_fn = torch.nn.GELU()
        for layer in olmo.model.layers:
            layer.register_forward_hook(lambda module, inputs, output: hidden.append(output.numpy()))
        with torch.no_grad():
            return hidden, olmo(torch.from_numpy(ids)).logits.numpy()

    names = {"dumpd": dumpd, "np": np, "torch": torch, "model": olmo, "run_port": run_port}
    exec(block("docs/compare.md", "python", "np.savez")[1], names | {"ids": torch.arange(2, 18)[None]})

    cause = dumpd.compare(*block("docs/compare.md", "sh", "port.npz")[1].split()[2:]).cause
    assert (cause.name, cause.baseline_name) == ("layers.1", "model.layers.1.output")


def test_the_guide_to_rollouts_gets_a_log_prob_for_each_sampled_token(olmo):
    names = {"dumpd": dumpd, "policy": olmo, "trainer": olmo, "prompt": torch.arange(2, 6)[None]}
    exec(block("docs/training.md", "python", "policy.generate")[1], names)

    summary = dumpd.compare("dumps/trainer", "dumps/rollout")
    assert (summary.verdict, summary.outputs.next_tokens) == ("match", 16)

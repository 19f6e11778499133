"""What the demo does and says. It prints each step as the command that does the same."""

import contextlib
import json
import shlex
import signal
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
import msgspec
from rich.console import Console
from rich.text import Text

from dumpd.comparator.model.records import Summary
from dumpd.core.environment import read_environment
from dumpd.core.errors import DumpdError
from dumpd.demo.cluster import DemoCluster
from dumpd.report.terminal import TerminalReport, stdout_console
from dumpd_client import DumpClient

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_FILES = ["*.json", "merges.txt", "model.safetensors"]
_JOBS = {"stable": 1, "canary": 3}
_MAX_TOKENS = 3
_REQUEST = {"prompt": "The capital of France is", "max_tokens": _MAX_TOKENS}
_ATTACH_SECONDS = 60.0


def run_demo(*, keep: bool, built_in: bool) -> bool:
    """Whether the clean runs matched and the planted bug was the one found."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    console = stdout_console()
    model = None if built_in else _fetch_model(console)
    with (
        tempfile.TemporaryDirectory(prefix="dumpd-demo-") as scratch,
        contextlib.closing(DemoCluster(Path(scratch))) as cluster,
        httpx.Client(trust_env=False, timeout=600) as http,
    ):
        captures = read_environment().dir.absolute() / "demo" if keep else Path(scratch) / "dumps"
        demo = _Demo(cluster, http, console)
        demo.start(captures, model)
        found = demo.find_planted_bug()
        if keep:
            demo.stay(captures)
    return found


def _fetch_model(console: Console) -> str | None:
    """The real model's folder, or None after saying why not."""
    if find_spec("transformers") is None:
        reason = "transformers is not installed (pip install transformers)"
    else:
        try:
            from huggingface_hub import snapshot_download

            folder = snapshot_download(_MODEL, allow_patterns=_MODEL_FILES)
            if all(Path(folder, name).is_file() for name in ("model.safetensors", "config.json", "tokenizer.json")):
                return folder
            reason = f"The hub cannot be reached, and the cached copy of {_MODEL} is not whole"
        except Exception as error:  # The hub's client raises many kinds, and each means the same here.
            reason = f"{_MODEL} cannot be fetched from the hub ({type(error).__name__})"
    console.print(Text(f"{reason}, so the demo uses a small built-in model."))
    return None


class _Demo:
    def __init__(self, cluster: DemoCluster, http: httpx.Client, console: Console) -> None:
        self._cluster = cluster
        self._http = http
        self._console = console
        self._controller = ""
        self._servers: dict[str, str] = {}

    def start(self, captures: Path, model: str | None) -> None:
        name = _MODEL if model else "a small built-in Llama"
        self._say(f"Starting a controller, and {name} twice: stable on 1 rank, canary on 3 with tensor parallelism.")
        self._controller = self._cluster.start_controller(captures)
        self._servers = self._cluster.start_jobs(_JOBS, model)
        deadline = time.monotonic() + _ATTACH_SECONDS
        while self._live_ranks() < sum(_JOBS.values()):
            self._cluster.check()
            if time.monotonic() > deadline:
                raise DumpdError("The demo's ranks did not reach the controller.")
            time.sleep(0.1)

    def find_planted_bug(self) -> bool:
        self._say("1. Probe the canary against the stable server.")
        clean = self._probe()

        self._say("2. Plant a bug in the live canary: one layer skips its all-reduce.")
        planted = self._post(f"{self._servers['canary']}/plant-bug")["planted"]
        self._note(f"planted in {planted}")

        self._say("3. Probe it again.")
        broken = self._probe()

        found = broken.cause.module if broken.cause else None
        if clean.verdict == "match" and found == planted:
            self._say(f"dumpd found the planted bug: {found}")
            return True
        self._say(f"The demo failed. The clean runs gave {clean.verdict}; dumpd named {found} for a bug in {planted}.")
        return False

    def stay(self, captures: Path) -> None:
        self._say(f"Everything stays up until Ctrl-C. Captures are kept in {captures}. Try, in another terminal:")
        for line in (
            f"export DUMPD_URL={self._controller}",
            "dumpd status",
            self._probe_command(),
            _curl(f"{self._controller}/configure", {"enable": True, "filter": "layer_id < 2"}),
            *(_curl(f"{server}/v1/completions", _REQUEST) for server in self._servers.values()),
            "dumpd disable; dumpd ls; dumpd show canary",
            shlex.join(["dumpd", "compare", str(captures / "stable"), str(captures / "canary")]),
            f"# The operator's page: {self._controller}, and the API's docs: {self._controller}/docs",
        ):
            self._note(line)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                self._cluster.check()
                time.sleep(0.5)

    def _probe(self) -> Summary:
        target, baseline = self._servers["canary"], self._servers["stable"]
        self._console.print(Text(f"$ {self._probe_command()}", "cyan"))
        with DumpClient(self._controller) as client:
            answer = client.probe(target, baseline=baseline, max_tokens=_MAX_TOKENS, progress=self._note)
        summary = msgspec.convert(answer.model_dump(), Summary)
        TerminalReport(f"{answer.target} against {answer.baseline}").show(summary, self._console)
        return summary

    def _probe_command(self) -> str:
        return f"dumpd probe {self._servers['canary']} --baseline {self._servers['stable']} --max-tokens {_MAX_TOKENS}"

    def _live_ranks(self) -> int:
        jobs = self._answer("GET", f"{self._controller}/state")["jobs"]
        return sum(rank["alive"] for job in jobs if job["job"] in _JOBS for rank in job["ranks"])

    def _post(self, url: str, body: dict[str, Any] | None = None) -> Any:
        self._console.print(Text(f"$ {_curl(url, body)}", "cyan"))
        return self._answer("POST", url, body)

    def _answer(self, method: str, url: str, body: dict[str, Any] | None = None) -> Any:
        try:
            response = self._http.request(method, url, json=body)
        except httpx.HTTPError as error:
            self._cluster.check()
            raise DumpdError(f"{url} did not answer: {error}") from None
        if not response.is_success:
            raise DumpdError(f"{url} answered {response.status_code}: {response.text}")
        return response.json()

    def _say(self, text: str) -> None:
        self._console.print(Text(f"\n{text}", "bold"))

    def _note(self, text: str) -> None:
        self._console.print(Text(f"  {text}"))


def _curl(url: str, body: dict[str, Any] | None) -> str:
    return shlex.join(["curl", "-X", "POST", url.removeprefix("http://"), *(["-d", json.dumps(body)] if body else [])])

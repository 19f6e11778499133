"""The ranks of the serving jobs. Rank 0 of each answers completions on loopback, and passes them on to the others."""

import argparse
import json
import multiprocessing
import signal
import sys
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from dumpd import attach, context
from dumpd.core.parent_watchdog import exit_with_parent
from dumpd.demo.models import TextGenerator, load_generator
from dumpd.demo.tensor_parallel import plant_bug, shard

_MAX_TOKENS = 256
_MAX_PROMPT_LENGTH = 2000
_USAGE = 'POST /v1/completions takes {"prompt": text, "max_tokens": 1 to 256}. POST /plant-bug breaks the canary.'


def main() -> None:
    """Loads torch and the model once, and forks every rank. It ends them all if one ends, or on SIGTERM."""
    parser = argparse.ArgumentParser()
    parser.add_argument("sizes", type=json.loads, help="each job's number of ranks")
    parser.add_argument("--model")
    options = parser.parse_args()
    torch.set_num_threads(1)
    generator = load_generator(options.model)
    torch.compiler.reset()  # It imports Dynamo, which DTensor would otherwise do in every rank.
    fork = multiprocessing.get_context("fork").Process
    ranks = [
        fork(target=_serve, args=(generator, job, rank, size), name=f"Rank {rank} of {job}", daemon=True)
        for job, size in options.sizes.items()
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ended = wait([rank.sentinel for rank in ranks])
    sys.exit(next(f"{rank.name} has ended." for rank in ranks if rank.sentinel in ended))


def _serve(generator: TextGenerator, job: str, rank: int, size: int) -> None:
    exit_with_parent()
    if size > 1:
        # The other ranks wait in a broadcast for as long as no request comes.
        forever = timedelta(days=20)
        dist.init_process_group("gloo", f"file://{Path.cwd() / job}.rendezvous", forever, size, rank)
        shard(generator.model, init_device_mesh("cpu", (size,), mesh_dim_names=("tp",)))

    attach(generator.model, job=job)

    while rank:
        _execute(generator, _share({}))
    server = HTTPServer(("127.0.0.1", 0), _handler_for(generator))
    print(f"{job} is ready at http://127.0.0.1:{server.server_port}.", flush=True)
    server.serve_forever()


def _share(request: dict[str, Any]) -> dict[str, Any]:
    """Rank 0's request, on every rank."""
    box = [request]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def _execute(generator: TextGenerator, request: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in request:
        return {"planted": plant_bug(generator.model)}
    with context(request_id=request["id"]):  # This and `attach` are all that a server needs.
        text = generator.generate(request["prompt"], request["max_tokens"])
    return {"choices": [{"index": 0, "text": text, "finish_reason": "length"}]}


def _parse(path: str, body: bytes, request_id: str | None) -> dict[str, Any] | None:
    if path == "/plant-bug" and dist.is_initialized():
        return {}
    try:
        request = {"max_tokens": 8, **json.loads(body), "id": request_id}
        has_prompt = 0 < len(request["prompt"].encode()) <= _MAX_PROMPT_LENGTH
        is_valid = has_prompt and type(request["max_tokens"]) is int and 0 < request["max_tokens"] <= _MAX_TOKENS
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return request if path == "/v1/completions" and is_valid else None


def _handler_for(generator: TextGenerator) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = _parse(self.path, body, self.headers.get("X-Request-Id"))
            answer = {"detail": _USAGE} if request is None else _execute(generator, _share(request))
            self.send_response(400 if request is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    return Handler


if __name__ == "__main__":
    main()

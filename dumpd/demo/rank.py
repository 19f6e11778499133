"""One rank of a serving job. Rank 0 answers completions on loopback, and passes each request on to the others."""

import argparse
import json
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dumpd
from dumpd.demo.models import TextGenerator, load_generator
from dumpd.demo.tensor_parallel import plant_bug, shard

_MAX_TOKENS = 256
_MAX_PROMPT_LENGTH = 2000
_USAGE = 'POST /v1/completions takes {"prompt": text, "max_tokens": 1 to 256}. POST /plant-bug breaks the canary.'


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag, kind in (("--job", str), ("--rank", int), ("--size", int), ("--rendezvous", str), ("--model", str)):
        parser.add_argument(flag, type=kind)
    options = parser.parse_args()
    torch.set_num_threads(1)
    generator = load_generator(options.model)
    if options.size > 1:
        # The other ranks wait in a broadcast for as long as no request comes.
        forever = timedelta(days=20)
        dist.init_process_group("gloo", f"file://{options.rendezvous}", forever, options.size, options.rank)
        shard(generator.model, init_device_mesh("cpu", (options.size,), mesh_dim_names=("tp",)))

    dumpd.attach(generator.model, job=options.job)

    while options.rank:
        _execute(generator, _share({}))
    server = HTTPServer(("127.0.0.1", 0), _handler_for(generator))
    print(f"ready http://127.0.0.1:{server.server_port}", flush=True)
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
    with dumpd.context(request_id=request["id"]):  # This and `attach` are all that a server needs.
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

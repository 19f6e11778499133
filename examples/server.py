"""A small language model behind HTTP, for docs/tutorial.md. It knows nothing of dumpd."""

import argparse
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from torch import Tensor, nn

WIDTH, HEADS, LAYERS = 64, 4, 4

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def old_kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT * query.size(-1) ** -0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


def new_kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT
    scores = scores * query.size(-2) ** -0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


class Attention(nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.kernel(query, key, value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(kernel)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.norm(hidden))
        return hidden + self.mlp(hidden)


class Model(nn.Module):
    def __init__(self, kernels: list[Kernel]) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.layers = nn.Sequential(*map(Layer, kernels))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(input_ids)))


def serve(model: Model, port: int) -> None:
    @torch.inference_mode()
    def score(text: bytes) -> float:
        tokens = torch.tensor([[0, *text]])
        return nn.functional.cross_entropy(model(tokens)[0, :-1], tokens[0, 1:]).item()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            loss = score(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"loss {loss:.4f}\n".encode())

        def log_message(self, *_: object) -> None:
            pass

    score(b"warm-up")
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--new-kernel", action="store_true", help="use it in the upper half of the layers")
    flags = parser.parse_args()
    torch.manual_seed(0)
    upper = new_kernel if flags.new_kernel else old_kernel
    serve(Model([old_kernel if index < LAYERS // 2 else upper for index in range(LAYERS)]).eval(), flags.port)

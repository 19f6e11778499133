"""A decoder as engines write one, and an engine that serves it from CUDA graphs in each of the ways that they do."""

import contextlib

import torch
from torch import nn

from dumpd.engines import Adapter, EngineStep, Packing, graphs

WIDTH, VOCABULARY = 16, 64


class Layer(nn.Module):
    """It works in place, returns strided views, and runs one branch on a second stream."""

    def __init__(self):
        super().__init__()
        self.norm, self.fused = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.act, self.shared = nn.SiLU(inplace=True), nn.Linear(WIDTH, WIDTH)
        self.attention, self.side = Attention(), torch.cuda.Stream()

    def forward(self, x):
        normed, main = self.norm(x), torch.cuda.current_stream()
        gate, up = self.fused(normed).chunk(2, -1)
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            shared = self.shared(normed)
        gated = self.act(gate) * up
        main.wait_stream(self.side)
        return x.add_(self.attention(shared) + gated)


class Attention(nn.Module):
    """Engines run it between their graphs, into a buffer that the graph before has made."""

    def forward(self, x):
        self.run(lambda given, out: torch.tanh(given, out=out), x, result := torch.empty_like(x))
        return result

    @staticmethod
    def run(kernel, *tensors):
        kernel(*tensors)


class Body(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.extra = nn.ModuleDict(extra)

    def forward(self, input_ids, positions):
        x = self.embed(input_ids) + positions[:, None]
        for each in self.extra.values():
            each(x)
        for layer in self.layers:
            x = layer(x)
        return x


class Decoder(nn.Module):
    def __init__(self, **extra):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.lm_head = Body(extra), nn.Linear(WIDTH, VOCABULARY)
        self.eval().requires_grad_(False)

    def forward(self, input_ids, positions):
        return self.lm_head(self.model(input_ids, positions))


def capture_graph(run, pool=None):
    """Warms `run` up and captures it, as torch's documentation says."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, pool, stream):
        result = run()
    return graph, result


class Engine(Adapter):
    """`style` is `full`, or `pieces` for graphs of the body alone that break at each attention, or else `eager`."""

    names_requests = True

    def __init__(self, gpu, model, style, sizes=(8, 4, 1)):
        super().__init__("torch")
        self.model, self._gpu, self._style, self._sizes, self._graphs = model, gpu, style, sizes, {}
        self._ids, self._positions = (gpu.put(torch.zeros(max(sizes), dtype=torch.long)) for _ in range(2))
        self._hidden = gpu.put(torch.zeros(max(sizes), WIDTH))

    def start(self):
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        with (
            self.warm_up(self.model),
            graphs.capturing_graphs(self.model, [self.model.model]),
            torch.cuda.stream(stream),
        ):
            for size in () if self._style == "eager" else self._sizes:
                inputs = self._ids[:size], self._positions[:size]
                self.model.forward(*inputs)
                torch.cuda.synchronize()
                self._graphs[size] = self._capture(inputs, pool)
        torch.cuda.synchronize()

    def serve(self, **requests):
        """Gives the logits. The engine says nothing of its padding."""
        ids = self._gpu.put(torch.tensor([token for tokens in requests.values() for token in tokens]))
        positions, lengths = ids % 5, [len(tokens) for tokens in requests.values()]
        size = min(size for size in self._sizes if size >= len(ids))
        self._ids[: len(ids)], self._positions[: len(ids)] = ids, positions
        owners = [at for at, length in enumerate(lengths) for _ in range(length)]
        with self.step(self.model, EngineStep(requests, lambda: Packing([*requests], lengths, ids, positions, owners))):
            if self._style == "full":
                return self._replay(size)[: len(ids)].clone()
            with self._body_replaced(lambda *_: self._replay(size)[: len(ids)]):
                return self.model.forward(ids, positions)

    def _replay(self, size):
        parts, result = self._graphs[size]
        for part in parts:
            part()
        return result

    def _capture(self, inputs, pool):
        parts, open_graph = [], []

        def begin():
            open_graph.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool)

        def end():
            (graph := open_graph.pop()).capture_end()
            parts.append(graph.replay)

        def run_between(kernel, *tensors):
            end()
            parts.append(lambda: kernel(*tensors))
            begin()

        attentions = [layer.attention for layer in self.model.model.layers] if self._style == "pieces" else []
        for each in attentions:
            each.run = run_between
        begin()
        result = (self.model if self._style == "full" else self.model.model).forward(*inputs)
        if self._style == "pieces":  # All sizes share one buffer for the result.
            result = self._hidden[: len(result)].copy_(result)
        end()
        for each in attentions:
            del each.run
        return parts, result

    @contextlib.contextmanager
    def _body_replaced(self, forward):
        if self._style == "pieces":
            self.model.model.forward = forward
        try:
            yield
        finally:
            vars(self.model.model).pop("forward", None)

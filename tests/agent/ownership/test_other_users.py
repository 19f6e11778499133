"""A capture of one request holds nothing of the others, and all of its own where the model keeps tokens in order."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import dumpd
from dumpd.engines import Adapter, EngineStep, Packing
from dumpd.engines.sglang import SglangAdapter
from tests.support.captures import compared, during, new_folder, recorded
from tests.support.continuous import PROMPTS, generate_together
from tests.support.examples import examples
from tests.support.models import Function

MARKER, WORD, WIDTH = 7_654_321, "hunter2", 4
SPELLINGS = [WORD.encode(), b"7654321", *(struct.pack(code, MARKER) for code in "ifd")]
PAST = torch.ones(1, WIDTH)
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


@dataclass
class Request:
    name: str
    prompt: str
    seed: int
    tokens: list
    embedded: torch.Tensor


def request_of(number, length):
    """Number 0 is the probe, whose tokens count from 1. Each part of any other request holds a marker."""
    tokens = [MARKER] * length if number else list(range(1, length + 1))
    words = (f"{WORD}-{number}", WORD, MARKER) if number else ("probe", "hello", 5)
    return Request(*words, tokens, torch.tensor(tokens).float()[:, None].repeat(1, WIDTH))


def written_into(buffer, rows, order):
    for place, row in enumerate(order.tolist()):
        buffer[place] = rows[row]
    return buffer


def in_place(rows, order):
    rows = rows.clone()
    rows[:, :2].copy_(rows[order, :2])
    return rows


def viewed_before_each_row(buffer, rows):
    for place, row in enumerate(rows):
        buffer.view(len(rows), -1)[place] = row
    return buffer


def after_a_prefix(rows, prefix):
    """As SGLang's plain attention pads a chunk's queries. The prefix's rows hold whatever lay there."""
    (buffer := torch.empty(2, prefix + len(rows), WIDTH // 2)).numpy().fill(MARKER)
    buffer[:, prefix:] = rows.view(-1, 2, WIDTH // 2).transpose(0, 1)
    return buffer


def others(batch):
    return [request for request in batch.requests if request.name != "probe"]


def with_tags(x, batch):
    with dumpd.context(users=[each.name for each in batch.requests], latest=others(batch)[0].prompt):
        dumpd.dump("tagged", x, seed=others(batch)[0].seed)


def for_each_user(x, batch):
    for request in batch.requests:
        with dumpd.context(request_id=request.name, latest=others(batch)[0].prompt):
            dumpd.dump("prompt", request.prompt)
            dumpd.dump("everything", x.flip(0))


def attend(queries, keys, **options):
    heads = (each[None, None] for each in (queries, keys, keys))
    return functional.scaled_dot_product_attention(*heads, **options)[0, 0]


# What a model or a server may do with a batch's rows `x`, and hand to a module or a dump.
DEEDS = {
    "routed": lambda x, b: x[b.order],
    "routed and transformed": lambda x, b: functional.linear(x.index_select(0, b.order).relu(), torch.eye(WIDTH)),
    "routed in a batch of one": lambda x, b: x[None][:, b.order],
    "gathered": lambda x, b: x.gather(0, b.order[:, None].expand_as(x)),
    "scattered": lambda x, b: torch.zeros_like(x).scatter(0, b.order[:, None].expand_as(x), x),
    "added by index": lambda x, b: torch.zeros_like(x).index_add_(0, b.order, x),
    "put": lambda x, b: torch.empty_like(x).index_put_((b.order,), x),
    "looked up": lambda x, b: functional.embedding(b.order, x),
    "by a one-hot product": lambda x, b: torch.eye(len(x))[b.order] @ x,
    "row by row": lambda x, b: written_into(torch.zeros(x.shape), x, b.order),
    "row by row, over the batch": lambda x, b: written_into(x.clone(), x, b.order),
    "a column over the batch": lambda x, b: written_into(x.clone().T, x[b.order].T, torch.arange(1)).T,
    "views of a buffer, as it is filled": lambda x, b: viewed_before_each_row(left_over(x), x),
    "after a prefix": lambda x, b: after_a_prefix(x[b.order[:2]], 20) * 1,
    "one row after a prefix": lambda x, b: after_a_prefix(x[b.order[:1]], 20)[:, 19:] * 1,
    "in place": lambda x, b: in_place(x, b.order),
    "by a mask": lambda x, b: torch.cat([x[b.order % 2 == 0], x[b.order % 2 == 1]]),
    "through Python": lambda x, b: torch.tensor(x.tolist()[::-1]),
    "through numpy": lambda x, b: x.detach().numpy()[::-1],
    "sorted": lambda x, b: x.sort(0, descending=True).values,
    "a sorted column": lambda x, b: x[:, 0].sort(descending=True).values,
    "flipped": lambda x, b: x.flip(0),
    "rolled": lambda x, b: x.roll(1, 0),
    "shifted": lambda x, b: functional.pad(x, (0, 0, 1, -1)),
    "rotated": lambda x, b: torch.cat([x[1:], x[:1]]),
    "stacked backwards": lambda x, b: torch.stack(x.unbind()[::-1]),
    "transposed and reshaped": lambda x, b: x.T.reshape(x.shape),
    "transposed": lambda x, b: x.T.contiguous(),
    "pairs": lambda x, b: x[:, :1] + x[:, 0] * 0 + x[:, 0],
    "scores": lambda x, b: x @ x.T,
    "scores, rolled": lambda x, b: (x @ x.T).roll(1, 1),
    "scores, picked": lambda x, b: (x @ x.T)[:, b.order],
    "scores, less their largest": lambda x, b: x @ x.T - (x @ x.T).amax(1, keepdim=True),
    "one score, for all": lambda x, b: (x @ x.T)[:, :1].expand(-1, len(x)) + 0,
    "convolved with a stride": lambda x, b: functional.conv1d(x.T, torch.ones(1, WIDTH, 1), None, 2, len(x) // 2).T,
    "spaced up to the largest": lambda x, b: torch.linspace(x.detach().min(), x.detach().max(), len(x)),
    "joined to a table and added": lambda x, b: x + torch.cat([x, torch.full_like(x, 0.5)], 1).amax(),
    "routed into a table and added": lambda x, b: x + torch.full_like(x, 0.5).index_add(0, b.order, x),
    "written into a table and added": lambda x, b: x + written_into(torch.full_like(x, 0.5), x, b.order),
    "sparse and added": lambda x, b: x + x.flip(0).to_sparse().to_dense(),
    "summed up": lambda x, b: x.cumsum(0),
    "the largest, for all": lambda x, b: x.amax(0).expand_as(x),
    "convolved": lambda x, b: functional.conv1d(x.T, torch.ones(WIDTH, WIDTH, 3), padding=1).T,
    "one row, for all": lambda x, b: x[b.order[0]].repeat(len(x), 1),
    "a cache": lambda x, b: b.cache,
    "a part of a cache": lambda x, b: torch.empty_like(x).copy_(b.cache),
    "a product with a cache": lambda x, b: x @ b.cache.T,
    "a product with a cache, from the left": lambda x, b: (b.cache @ x.T).T,
    "a product with a cache, and a layer": lambda x, b: x + functional.linear(x @ b.cache.T, torch.ones(WIDTH, len(x))),
    "a product with a cache, summed": lambda x, b: x + (x @ b.cache.T).sum(-1, keepdim=True),
    "a cache for weights": lambda x, b: functional.linear(x, b.cache[:1], b.cache[0, :1]),
    "a cache for a norm's weights": lambda x, b: functional.layer_norm(x, (WIDTH,), b.cache[0], b.cache[0]),
    "a cache for a filter": lambda x, b: functional.conv1d(x[:, None], b.cache[None, :1, :1])[:, 0],
    "a cache added": lambda x, b: x + b.cache,
    "a cache added in place": lambda x, b: x.clone().add_(b.cache),
    "a row of a cache added": lambda x, b: x + b.cache[0],
    "a cache's largest added": lambda x, b: x + b.cache.max(),
    "a cache transformed and added": lambda x, b: x + functional.linear(b.cache.relu(), torch.eye(WIDTH)),
    "a cache copied and added": lambda x, b: x + torch.empty(x.numel()).copy_(b.cache.flatten()).view_as(x),
    "a cache looked up": lambda x, b: b.cache[x[:, 0].long() * 0],
    "a cache beside": lambda x, b: torch.cat([x, b.cache], 1),
    "a cache chosen": lambda x, b: torch.where(x > 0, b.cache, x),
    "a cache put in by a mask": lambda x, b: (x @ torch.eye(WIDTH)).masked_scatter(x > 0, b.cache),
    "a cache read without a mask": lambda x, b: (x @ b.cache.T).softmax(-1) @ b.cache,
    "a cache attended to without a mask": lambda x, b: attend(x, b.cache),
    "the batch read without a mask": lambda x, b: (x @ x.T).softmax(-1) @ x,
    "the batch attended to without a mask": lambda x, b: attend(x, x),
    "through Python and added": lambda x, b: x + torch.tensor([[others(b)[0].seed] * WIDTH] * len(x)),
    "filled": lambda x, b: torch.full_like(x, others(b)[0].seed),
    "requests": lambda x, b: b.requests,
    "a number": lambda x, b: others(b)[0].seed,
    "a number in a tensor": lambda x, b: x.max(),
    "a text": lambda x, b: others(b)[0].prompt,
    "bytes": lambda x, b: others(b)[0].prompt.encode(),
    "keys": lambda x, b: {each.name: None for each in b.requests} | {each.seed: x[:0] for each in b.requests},
    "rows by name": lambda x, b: dict(zip((each.name for each in b.requests), x.split(b.lengths), strict=False)),
    "an error": lambda x, b: dumpd.dump("failing", lambda: {}[others(b)[0].prompt]),
    "a dump's name": lambda x, b: dumpd.dump(others(b)[0].name, 1),
    "the name of rows that are kept": lambda x, b: dumpd.dump("+".join(each.name for each in b.requests), x),
    "the key of rows that are kept": lambda x, b: {others(b)[0].name: x},
    "tags": with_tags,
    "for each user": for_each_user,
}


def serve(model, requests, padding, *arguments, **keywords):
    lengths, names = [len(each.tokens) for each in requests], [each.name for each in requests]
    ids = torch.tensor([token for each in requests for token in each.tokens] + [MARKER] * padding)
    with Adapter("ours").step(model, EngineStep(names, lambda: Packing(names, lengths, ids))):
        return model(ids, *arguments, **keywords)


def assert_no_marker(capture):
    stored = b"".join(path.read_bytes() for path in capture.path.rglob("*") if path.is_file())
    assert [spelling for spelling in SPELLINGS if spelling in stored] == []
    for tags in capture.tags():
        with contextlib.suppress(dumpd.DumpdError):  # Dropped.
            value = capture.tensor(tags["name"], order=tags["order"])
            assert not isinstance(value, torch.Tensor) or (value.float().abs() < MARKER / 100).all(), tags["name"]


@settings(max_examples=examples(40))
@given(
    lengths=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    padding=st.integers(0, 2),
    shuffler=st.randoms(),
    mode=st.sampled_from(MODES),
    kept=st.sampled_from([{"mode": "tensors"}, {"mode": "stats"}, {"ops": True}]),
)
def test_no_stored_byte_holds_another_requests_marker(tmp_path, lengths, padding, shuffler, mode, kept):
    requests = [request_of(number, length) for number, length in enumerate(lengths)]
    shuffler.shuffle(requests)
    count = sum(lengths) + padding
    batch = SimpleNamespace(
        requests=requests,
        lengths=[*(len(each.tokens) for each in requests), padding],
        order=torch.tensor(shuffler.sample(range(count), count)),
        cache=torch.full((count, WIDTH), float(MARKER)),
    )

    def run(ids, batch):
        x = ids[:, None].float().repeat(1, WIDTH)
        for name, deed in DEEDS.items():
            dumpd.dump(name, model.anything(deed(x, batch)))
        return x

    model = Function(run, anything=Function(lambda value: value))
    with mode(), dumpd.record(folder := new_folder(tmp_path), model, request_id="probe", **kept):
        serve(model, requests, padding, batch)

    assert_no_marker(capture := dumpd.load(folder))
    assert capture.stats("output").max == lengths[0]
    assert any("could not be told from other requests'" in problem for problem in capture.problems)


def test_tokens_that_the_model_takes_out_of_request_objects_are_known_by_their_values(tmp_path):
    requests, names = [request_of(1, 3), request_of(0, 2)], [f"{WORD}-1", "probe"]
    ids = torch.tensor([MARKER] * 3 + [1, 2])
    model = Function(lambda requests: torch.tensor([token for each in requests for token in each.tokens]) * 2)

    def run(model):
        with Adapter("ours").step(model, EngineStep(names, lambda: Packing(names, [3, 2], ids))):
            dumpd.context(request_id="probe")(model)(requests)  # Which says nothing of a shared step's parts.

    assert_no_marker(capture := during(tmp_path, model, run, request_id="probe"))
    assert (capture.tensor("input_ids").tolist(), capture.tensor("output").tolist()) == ([1, 2], [2, 4])
    assert capture.status == "incomplete"


@pytest.mark.parametrize("mode", MODES)
def test_rows_that_come_back_from_routing_order_are_kept_again(tmp_path, mode):
    def run(ids):
        order = ids.argsort(descending=True)
        return model.ffn(ids[order, None].float())[order.argsort()]

    model = Function(run, ffn=Function(torch.neg))
    with mode(), dumpd.record(tmp_path, model, request_id="probe"):
        serve(model, [request_of(0, 2), request_of(1, 2)], 0)
    assert (capture := dumpd.load(tmp_path)).tensor("output").tolist() == [[-1], [-2]]
    assert "dropped 2 tensors" in capture.problems[0]


def handed_on(tmp_path, deed, requests):
    """What a module is given and returns, where the root passes it `deed` of the batch's rows."""

    def run(ids):
        x = ids[:, None].float().repeat(1, WIDTH)
        model.anything(deed(x))
        return x

    model = Function(run, anything=Function(lambda value: value))
    return during(tmp_path, model, lambda _: serve(model, requests, 0), request_id="probe")


def left_over(x):
    """As the allocator may hand it out. No operator sees numpy's write."""
    (buffer := torch.empty_like(x)).numpy().fill(MARKER)
    return buffer


@pytest.mark.parametrize("deed", [lambda x: (x @ x.T).softmax(-1), lambda x: x.renorm(2, 1, 1)])
def test_rows_that_are_scaled_by_the_whole_batch_are_left_out(tmp_path, deed):
    assert "dropped 2 tensors" in handed_on(tmp_path, deed, [request_of(1, 2), request_of(0, 3)]).problems[0]


def test_rows_that_are_joined_to_a_table_are_kept(tmp_path):
    requests = [request_of(1, 2), request_of(0, 1)]
    capture = handed_on(tmp_path, lambda x: torch.cat([x, torch.full_like(x, 0.5)], 1), requests)
    assert capture.tensor("anything.output").tolist() == [[1] * WIDTH + [0.5] * WIDTH]


def test_rows_that_fill_an_empty_tensor_with_heads_first_are_kept(tmp_path):
    def put_together(x):
        heads = x.view(1, -1, 2, 2).transpose(1, 2)
        keys = heads.new_empty(*heads.shape[:-1], 4)
        keys[..., :2], keys[..., 2:] = heads, -heads
        return keys

    capture = handed_on(tmp_path, put_together, [request_of(1, 2), request_of(0, 1)])
    assert capture.tensor("anything.output").tolist() == [[[[1, 1, -1, -1]]] * 2]


@pytest.mark.parametrize(
    ("length", "prefix"), [(3, 4), (1, 4), (3, 2)], ids=["rows", "one row", "as long as the batch"]
)
def test_a_chunk_that_is_padded_to_its_whole_prompt_is_kept(tmp_path, length, prefix):
    def one_at_a_time(x):
        result = torch.empty_like(x)
        for own in (slice(2), slice(2, None)):
            result[own] = after_a_prefix(x[own], prefix).neg()[:, prefix:].transpose(0, 1).flatten(1)
        return result

    assert_no_marker(capture := handed_on(tmp_path, one_at_a_time, [request_of(1, 2), request_of(0, length)]))
    assert capture.tensor("anything.output")[:, 0].tolist() == [-1, -2, -3][:length]


@pytest.mark.parametrize(
    "write", [torch.Tensor.copy_, lambda part, rows: torch.neg(rows, out=part)], ids=["copied", "as a result"]
)
@pytest.mark.parametrize("rows", [slice(3), slice(3, 5), slice(1)], ids=["its own", "another's", "one"])
def test_the_unwritten_rows_of_a_buffer_that_is_as_long_as_the_batch_are_left_out(tmp_path, write, rows):
    def padded(x):
        write((buffer := left_over(x))[-len(x[rows]) :], x[rows])
        return buffer * 1

    with torch.no_grad():
        capture = handed_on(tmp_path, padded, [request_of(0, 3), request_of(1, 2)])
    assert_no_marker(capture)
    assert "dropped 2 tensors" in capture.problems[0]


def test_a_row_that_is_written_only_in_part_is_left_out(tmp_path):
    def half(x):
        (buffer := left_over(x))[:, :2] = x[:, :2]
        return buffer

    assert_no_marker(handed_on(tmp_path, half, [request_of(0, 3), request_of(1, 2)]))


@pytest.mark.parametrize("length", [1, 2])
def test_a_cache_with_heads_first_keeps_only_the_slots_that_the_request_has_written(tmp_path, length):
    def between_its_heads(x):
        cache[:, :length] = x.view(-1, 2, 2).transpose(0, 1)
        dumpd.dump("own", cache[1, :length, 1:])
        return cache[0, 4:6]

    cache = torch.full((2, 8, 2), float(MARKER))
    assert_no_marker(capture := handed_on(tmp_path, between_its_heads, [request_of(0, length)]))
    assert capture.tensor("own").tolist() == [[1], [2]][:length]


def test_a_buffer_whose_rows_are_filled_in_different_ways_is_kept(tmp_path):
    def piecemeal(x):
        result = left_over(x)
        result[3:] = x[3:]
        result[0] = x[0]
        result[1:3, :2], result[1:3, 2:] = x[1:3, :2], x[1:3, 2:] * 0
        return result

    capture = handed_on(tmp_path, piecemeal, [request_of(0, 3), request_of(1, 2)])
    assert capture.tensor("anything.output").tolist() == [[1, 1, 1, 1], [2, 2, 0, 0], [3, 3, 0, 0]]


def test_a_buffer_for_a_modules_result_is_not_read_before_it_is_filled(tmp_path):
    assert_no_marker(capture := handed_on(tmp_path, left_over, [request_of(1, 2), request_of(0, 2)]))
    assert "dropped 2 tensors" in capture.problems[0]


def test_what_a_module_returns_from_an_unseen_kernel_is_kept(tmp_path):
    def kernel(x):
        (result := torch.empty_like(x)).numpy()[:] = -x.numpy()
        return result

    model = Function(lambda ids: model.b(model.a(ids[:, None].float())), a=Function(kernel), b=Function(kernel))
    requests = [request_of(1, 2), request_of(0, 2)]
    capture = during(tmp_path, model, lambda _: serve(model, requests, 0), request_id="probe")
    assert (capture.problems, capture.tensor("b.input.0").tolist()) == ([], [[-1], [-2]])


@pytest.mark.parametrize(
    "update",
    [lambda cache, row: cache.add_(row * 0), lambda cache, row: torch.where(torch.arange(8)[:, None] == 0, row, cache)],
)
def test_a_request_that_is_alone_does_not_own_the_cache_that_it_updates(tmp_path, update):
    cache = torch.full((8, WIDTH), float(MARKER))
    assert_no_marker(handed_on(tmp_path, lambda x: update(cache, x[0]), [request_of(0, 2)]))


def test_a_cache_among_the_roots_arguments_is_left_out_beside_compiled_code_too(tmp_path):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    model, cache = Function(lambda ids, cache: ids * 2), torch.full((1, 8, WIDTH), float(MARKER))
    capture = during(tmp_path, model, lambda _: serve(model, [request_of(0, 1)], 0, cache), request_id="probe")
    assert_no_marker(capture)
    assert capture.tensor("output").tolist() == [2]


@pytest.mark.parametrize("deed", [lambda x, cache: cache, lambda x, cache: cache[None], lambda x, cache: x + cache])
def test_a_cache_with_a_row_for_each_token_is_left_out_beside_compiled_code(tmp_path, deed):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    cache = torch.full((2, WIDTH), float(MARKER))
    assert_no_marker(capture := handed_on(tmp_path, lambda x: deed(x, cache), [request_of(0, 2)]))
    assert "dropped 2 tensors" in capture.problems[0]


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_server_that_runs_one_request_at_a_time_keeps_none_of_its_caches(tmp_path, mode):
    def run(x, kv_cache, cache_position):
        model.k[0, 0] = kv_cache[0].keys[0] = x
        return model.anything((model.k, kv_cache[0].keys[1:], model.gain, x * 2))[-1]

    model = Function(run, anything=nn.Identity())
    model.register_buffer("k", torch.full((2, 2, WIDTH), float(MARKER)))
    model.register_buffer("gain", torch.ones(WIDTH))
    cache = [SimpleNamespace(keys=torch.full((2, WIDTH), float(MARKER)))]
    with mode(), dumpd.record(tmp_path, model, request_id="probe"), dumpd.context(request_id="probe"):
        model(torch.ones(WIDTH), kv_cache=cache, cache_position=torch.tensor([0]))
    assert_no_marker(capture := dumpd.load(tmp_path))
    assert "dropped 5 tensors" in capture.problems[0]
    assert [capture.tensor(f"anything.output.{place}")[0] for place in (2, 3)] == [1, 2]


@pytest.mark.parametrize("mode", MODES[:2])
def test_operators_keep_nothing_that_is_computed_from_a_cache_unless_the_request_made_it(tmp_path, mode):
    def run(x, kv_cache):
        (model.shared * 2).clone().flip(0).sum()
        kv_cache.keys = torch.cat([kv_cache.keys, x])
        return kv_cache.keys.neg()

    model, own = Function(run), SimpleNamespace(keys=torch.ones(0, WIDTH))
    model.register_buffer("shared", torch.full((2, 2, WIDTH), float(MARKER)))
    with mode(), dumpd.record(tmp_path, model, request_id="probe", ops=True), dumpd.context(request_id="probe"):
        for cache in (own, own, SimpleNamespace(keys=torch.full((2, WIDTH), float(MARKER)))):
            model(torch.ones(1, WIDTH), kv_cache=cache)
    capture = dumpd.load(tmp_path)
    assert capture.tensor("op.aten.neg.output", step=1).tolist() == [[-1] * WIDTH] * 2
    for tags in (tags for tags in capture.tags() if tags["kind"] == "op"):
        with contextlib.suppress(dumpd.DumpdError):  # Dropped.
            assert capture.tensor(tags["name"], step=tags["step"], call=tags["call"]).abs().max() == 1, tags


def test_a_request_that_is_alone_keeps_no_tag_of_one_that_waits(tmp_path):
    assert_no_marker(handed_on(tmp_path, lambda x: dumpd.dump("queued", x, user=WORD), [request_of(0, 2)]))


class Remembering(nn.Module):
    """Works what it holds into each row, and then lets `keep` put the batch's first row there."""

    def __init__(self, hold, keep):
        super().__init__()
        self.keep, self.anything = keep, nn.Identity()
        hold(self, torch.ones(1, WIDTH))

    def forward(self, ids):
        x = ids[:, None].float().repeat(1, WIDTH)
        result = self.anything(x * self.held)
        self.keep(self, x[:1])
        return result


HOLDERS = {
    "a buffer": lambda module, tensor: module.register_buffer("held", tensor),
    "an attribute": lambda module, tensor: setattr(module, "held", tensor),
}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(
    ("keep", "is_table"),
    [
        (lambda module, row: None, True),
        (lambda module, row: module.held.copy_(row), False),
        (lambda module, row: setattr(module, "held", row.clone()), False),
    ],
    ids=["left alone", "written to", "replaced"],
)
def test_what_the_model_holds_is_a_table_until_a_request_changes_it(tmp_path, mode, hold, keep, is_table):
    model = Remembering(hold, keep)
    with mode(), dumpd.record(tmp_path, model, request_id="probe"):
        serve(model, [request_of(1, 2)], 0)
        serve(model, [request_of(0, 2)], 0)
    assert_no_marker(capture := dumpd.load(tmp_path))
    assert (capture.status, "anything.output" in capture.names()) == (
        "complete" if is_table else "incomplete",
        is_table,
    )


def test_a_position_table_that_each_batch_chooses_is_kept_where_the_request_is_alone(tmp_path):
    def run(ids):
        model.inv_freq.copy_(torch.where(ids.max() > 100, 3.0, 2.0))
        return ids[:, None] * model.inv_freq

    (model := Function(run)).register_buffer("inv_freq", torch.ones(WIDTH))
    with dumpd.record(tmp_path, model, request_id="probe"):
        for requests in ([request_of(1, 2), request_of(0, 2)], [request_of(0, 2)]):
            serve(model, requests, 0)
    assert (capture := dumpd.load(tmp_path)).tensor("output", step=1)[:, 0].tolist() == [2, 4]
    assert "dropped 1 tensor" in capture.problems[0]


def test_a_parameter_that_a_step_writes_to_is_a_cache(tmp_path):
    def hold(module, tensor):
        module.held = nn.Parameter(tensor, requires_grad=False)

    model = Remembering(hold, lambda module, row: module.held.data.copy_(row))
    with dumpd.record(tmp_path, model, request_id="probe"):
        for _ in range(2):
            serve(model, [request_of(1, 2), request_of(0, 2)], 0)
    assert_no_marker(capture := dumpd.load(tmp_path))
    assert capture.tensor("output", step=0)[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "how",
    [
        lambda x, pool, own: attend(x, pool, attn_mask=own.expand(len(x), -1)),
        lambda x, pool, own: attend(x, pool[own]),
        lambda x, pool, own: attend(x, pool[-2:]),
        lambda x, pool, own: attend(x, torch.cat([PAST, x[-1:]])),
        lambda x, pool, own: (x @ pool.T).masked_fill(~own, -torch.inf).softmax(-1) @ pool,
        lambda x, pool, own: (x @ pool.T + torch.from_numpy(own.float().log().numpy())).softmax(-1) @ pool,
        lambda x, pool, own: (x @ pool[own].T).softmax(-1) @ pool[own],
    ],
)
@pytest.mark.parametrize(
    "requests", [[request_of(0, 1)], [request_of(1, 1), request_of(0, 1)]], ids=["alone", "shared"]
)
def test_attention_over_the_requests_own_part_of_a_cache_is_kept(tmp_path, how, requests):
    pool = torch.full((6, WIDTH), float(MARKER))

    def deed(x):
        pool[-2] = 1  # The probe's earlier token.
        pool.index_copy_(0, torch.tensor([0, 5])[-len(x) :], x)
        return how(x, pool, torch.arange(6) >= 4)

    assert_no_marker(capture := handed_on(tmp_path, deed, requests))
    assert capture.problems == []
    assert capture.tensor("anything.output").tolist() == [pytest.approx([1] * WIDTH, abs=0.05)]


def test_weights_and_position_tables_count_wherever_the_model_keeps_them(tmp_path):
    def linear_with(packed_weight):
        return lambda x: x @ packed_weight

    def run(ids, freqs_cis):
        x = model.linear(ids[:, None].float().repeat(1, WIDTH))
        return model.anything(x * model.quant_state.absmax * model.tables["gain"] * freqs_cis * torch.tensor(0.25))

    model = Function(run, anything=nn.Identity())
    model.linear, model.tables = linear_with(torch.eye(WIDTH)), {"gain": torch.full((WIDTH,), 2.0)}
    model.quant_state = SimpleNamespace(absmax=torch.full((WIDTH,), 2.0))
    requests, table = [request_of(1, 2), request_of(0, 2)], torch.full((4, WIDTH), 3.0)
    capture = during(tmp_path, model, lambda _: serve(model, requests, 0, freqs_cis=table), request_id="probe")
    assert capture.tensor("anything.output")[:, 0].tolist() == [3, 6]


@pytest.mark.parametrize("is_clean", [True, False])
def test_rows_that_a_device_has_routed_are_kept_once_they_join_the_residual(tmp_path, monkeypatch, is_clean):
    monkeypatch.setattr("dumpd.agent.ownership.picks.index_values", lambda index: None)
    order, cache = torch.tensor([3, 2, 1, 0]), torch.full((4, WIDTH), float(MARKER))

    def mixture(x):
        return x + torch.zeros_like(x).index_add_(0, order, x[order] if is_clean else x[order] + cache)

    assert_no_marker(capture := handed_on(tmp_path, mixture, [request_of(1, 2), request_of(0, 2)]))
    assert capture.status == ("complete" if is_clean else "incomplete")


def test_an_images_features_take_their_tokens_places(tmp_path):
    features = torch.full((1, WIDTH), 9.0)
    capture = handed_on(tmp_path, lambda x: x.masked_scatter(x == 2, features), [request_of(1, 2), request_of(0, 2)])
    assert (capture.problems, capture.tensor("anything.output")[:, 0].tolist()) == ([], [1, 9])


@pytest.mark.parametrize("shares_the_step", [False, True])
def test_an_all_reduce_may_bring_the_rows_of_another_ranks_requests(tmp_path, shares_the_step):
    store, gloo = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO

    def join(rank):
        (group := dist.ProcessGroup(store, rank, 2))._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, 2))
        return group

    def reduce(rank, x):
        """As tensor parallelism does, or as data-parallel attention gathers its tokens."""
        total = torch.zeros(2 if shares_the_step else 4, WIDTH)
        total.narrow(0, 0 if shares_the_step else 2 * rank, 2).copy_(x)
        groups[rank].allreduce([total]).wait()
        return total

    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(join, range(2)))
        pool.submit(reduce, 1, torch.full((2, WIDTH), 10.0 if shares_the_step else float(MARKER)))
        assert_no_marker(capture := handed_on(tmp_path, lambda x: reduce(0, x), [request_of(0, 2)]))
    assert capture.status == ("complete" if shares_the_step else "incomplete")


def test_a_block_inside_the_step_says_whose_a_dump_is(tmp_path):
    requests = [request_of(1, 2), request_of(0, 2)]
    model = Function(lambda ids: for_each_user(ids, SimpleNamespace(requests=requests)))
    capture = during(tmp_path, model, lambda _: serve(model, requests, 0), request_id="probe")
    assert capture.tensor("prompt") == "hello"


def test_ids_that_compiled_code_has_masked_are_still_the_tokens(tmp_path):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    # Like Inductor's, this result is made by no operator.
    model = Function(lambda ids: model.embed(torch.from_numpy(ids.numpy() % 3)).neg(), embed=nn.Embedding(3, 2))
    requests, wanted = [request_of(1, 2), request_of(0, 2)], 'kind == "output"'
    capture = during(tmp_path, model, lambda _: serve(model, requests, 0), request_id="probe", filter=wanted)
    assert (capture.problems, capture.tensor("embed.output").equal(model.embed.weight[1:])) == ([], True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.scale = nn.LayerNorm(6), nn.Linear(6, 18), 0.4

    def forward(self, x, mask, scale, phase):
        query, key, value = self.qkv(self.norm(x)).view(-1, 3, 2, 3).permute(1, 2, 0, 3)
        weights = (torch.einsum("htd,hsd->hts", query, key) * scale).masked_fill(~mask, -torch.inf).softmax(-1)
        return x + (weights @ value).transpose(0, 1).flatten(1)


class Dense(nn.Module):
    """As wide as the batch is long."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block, self.lm_head = nn.Embedding(9, 6), Block(), nn.Linear(6, 9)

    def forward(self, input_ids, positions):
        sequence = torch.arange(len(positions)) - positions
        mask = (sequence[:, None] == sequence) & (positions[:, None] >= positions)
        return self.lm_head(self.block(self.embed(input_ids), mask, self.block.scale, "whole"))


@pytest.mark.parametrize("mode", MODES)
def test_a_dense_model_with_its_own_attention_is_complete_and_matches(tmp_path, mode):
    model, ids, positions = Dense().eval(), torch.tensor([7, 8, 1, 2, 3, 4]), torch.tensor([0, 1, 0, 1, 2, 3])
    step = EngineStep(["other", "probe"], lambda: Packing(["other", "probe"], [2, 4], ids, positions))
    with mode():
        expected = model(ids, positions)
        with dumpd.record(tmp_path / "probe", model, request_id="probe"), Adapter("ours").step(model, step):
            assert model(ids, positions).equal(expected)
    report = compared(recorded(tmp_path, model, ids[2:], positions[2:]), dumpd.load(tmp_path / "probe"))
    assert (report.verdict, report.problems) == ("match", [])


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("gemma3_text", {}),
        ("phi3", {}),
        ("olmo2", {}),
        ("cohere", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("gpt_oss", {"attn_implementation": "eager", "experts_implementation": "grouped_mm"}),
        ("mixtral", {"experts_implementation": "eager"}),
        ("mixtral", {"experts_implementation": "grouped_mm"}),
    ],
)
def test_a_continuous_batch_lacks_only_what_lies_inside_experts(tmp_path, family, options):
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    options = dict(options)
    sizes |= {key: options.pop(key) for key in options.keys() & {"rope_parameters"}}
    config = transformers.AutoConfig.for_model(
        family, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    new_tokens = dict.fromkeys(PROMPTS, 3)
    with dumpd.record(tmp_path, model, request_id="probe", filter='not search("experts\\.act", name)'):
        generate_together(model, new_tokens)
    assert dumpd.load(tmp_path).problems == []


def sglang_step(model, mode, rids, ids, **fields):
    forward_mode = SimpleNamespace(is_extend=lambda: mode != "decode", is_target_verify=lambda: mode == "verify")
    batch = SimpleNamespace(rids=rids, input_ids=torch.tensor(ids), positions=None, forward_mode=forward_mode, **fields)
    runner = SimpleNamespace(model=model, is_draft_worker=False, forward=lambda _, batch: model(batch.input_ids))
    (adapter := SglangAdapter("sglang")).wrap(runner, "forward", adapter._forward)
    runner.forward(runner, batch)


@pytest.mark.parametrize(
    ("mode", "ids", "fields", "kept"),
    [
        ("decode", [MARKER, 1, MARKER, MARKER], {}, [1]),
        ("verify", [MARKER, MARKER, 1, 2], {}, [1, 2]),
        ("verify", [MARKER] * 3 + [1], {"ragged_verify_layout": SimpleNamespace(verify_lens_cpu=[3, 1])}, [1]),
        ("verify", [MARKER] * 3 + [1], {"ragged_verify_layout": SimpleNamespace(verify_lens_cpu=None)}, None),
    ],
    ids=["beams", "even drafts", "ragged drafts", "lengths on the device"],
)
def test_sglangs_rows_are_not_divided_evenly(tmp_path, mode, ids, fields, kept):
    capture = during(
        tmp_path,
        Function(torch.clone),
        lambda model: sglang_step(model, mode, [WORD, "probe"], ids, **fields),
        request_id="probe",
    )
    assert_no_marker(capture)
    assert capture.tensor("output").tolist() == kept if kept else capture.status == "incomplete"


def test_anothers_prompt_logprobs_are_not_cut_as_if_they_were_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("dumpd.agent.ownership.picks.index_values", lambda index: None)  # As on a device.
    last, asked = torch.tensor([2, 3]), torch.tensor([0, 1])
    head = Function(lambda x: {"next_token_logits": x[last], "input_token_logprobs": x[asked]})
    model = Function(lambda ids: head(ids.float()), logits_processor=head)
    step = "extend", [WORD, "probe"], [MARKER] * 3 + [1]
    capture = during(
        tmp_path, model, lambda _: sglang_step(model, *step, extend_seq_lens_cpu=[3, 1]), request_id="probe"
    )
    assert_no_marker(capture)
    assert capture.tensor("logits_processor.output.next_token_logits").tolist() == [1]

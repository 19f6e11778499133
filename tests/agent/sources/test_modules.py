"""What is captured from a model's modules, and under which names and tags."""

import dataclasses
import threading

import pytest
import torch
from torch import nn

import dumpd
from tests.support.captures import recorded
from tests.support.models import Function, llama, mlp, prompt


def test_names_and_tags_of_a_transformers_model(tmp_path):
    model, seen = llama("transformers"), []
    model.model.layers[3].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
    capture = recorded(tmp_path, model, input_ids=prompt())

    assert capture.status == "complete"
    assert torch.equal(capture.tensor("model.layers.3.mlp.output", step=0, rank=0), seen[0])
    assert torch.equal(capture.tensor("input.input_ids"), prompt())
    assert capture.tensor("model.norm.input.hidden_states").equal(capture.tensor("model.norm.input.0"))
    assert capture.tensor("output.logits").shape == (1, 12, 256)
    (tags,) = capture.tags("model.layers.3.mlp.output")
    expected = {"module": "model.layers.3.mlp", "module_class": "LlamaMLP", "layer_id": 3, "parent": "model.layers.3"}
    assert tags.items() >= {**expected, "kind": "output", "step": 0, "rank": 0, "call": 0}.items()
    assert capture.tags("model.layers.3.mlp.down_proj.output")[0]["order"] < tags["order"]


def test_nested_results_are_flattened(tmp_path):
    @dataclasses.dataclass
    class Routed:
        scores: torch.Tensor
        extra: dict

    model = Function(lambda x: (x, [x + 1, {"deep": Routed(x + 2, {"k": x + 3, 7: "text"})}], None))
    capture = recorded(tmp_path, model, torch.zeros(2))

    names = ["output.0", "output.1.0", "output.1.1.deep.scores", "output.1.1.deep.extra.k"]
    assert capture.names() == ["input.0", *names]
    assert [capture.tensor(name)[0].item() for name in names] == [0, 1, 2, 3]
    assert capture.tensor("output.1.1.deep.extra.7") == "text"


def test_a_structure_that_contains_itself(tmp_path):
    looped = [torch.ones(1)]
    looped.append(looped)
    assert recorded(tmp_path, Function(lambda: looped)).names() == ["output.0"]


def test_a_module_called_twice(tmp_path):
    grow = Function(lambda x: x * 2)
    capture = recorded(tmp_path, Function(lambda x: grow(grow(x)), grow=grow), torch.ones(1))

    assert [capture.tensor("grow.output", call=call).item() for call in (0, 1)] == [2, 4]
    with pytest.raises(dumpd.DumpdError, match=r"\(call=0\), \(call=1\)"):
        capture.tensor("grow.output")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_in_place_do_not_reach_what_was_captured(tmp_path, mode):
    first, second = Function(lambda x: x - 1), nn.ReLU(inplace=True)
    model = Function(lambda x: second(first(x).mul_(3)), first=first, second=second)
    with mode(), dumpd.record(tmp_path, model):
        model(torch.tensor([0.0, 2.0])).zero_()

    capture = dumpd.load(tmp_path)
    values = [capture.tensor(name).tolist() for name in ("first.output", "second.input.0", "second.output")]
    assert values == [[-1, 1], [-3, 3], [0, 3]]


def test_a_root_called_as_forward_is_a_step_like_any_other(tmp_path):
    model = mlp()
    with dumpd.record(tmp_path, model):
        outputs = [model.forward(torch.ones(4)), model(torch.zeros(4))]

    capture = dumpd.load(tmp_path)
    assert capture.steps == 2
    assert all(torch.equal(capture.tensor("output", step=step), outputs[step]) for step in (0, 1))


def test_threads_keep_their_own_steps_tags_and_parents(tmp_path):
    barrier = threading.Barrier(4)

    def meet(x):
        barrier.wait()
        dumpd.dump("inside", x)
        barrier.wait()
        return x

    inner = Function(meet)
    model = Function(lambda x: inner(x), inner=inner)

    def serve(number):
        with dumpd.context(worker=number):
            model(torch.tensor(number))

    with dumpd.record(tmp_path, model):
        threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    capture = dumpd.load(tmp_path)
    assert (capture.status, capture.steps) == ("complete", 4)
    for tags in capture.tags("inside"):
        assert tags["parent"] == "inner"
        assert capture.tensor("inner.output", step=tags["step"], worker=tags["worker"]).item() == tags["worker"]


def test_the_filter_selects_and_token_ids_are_kept(tmp_path):
    settings = {"filter": 'layer_id == 1 and search("mlp.output$", name)'}
    assert recorded(tmp_path, llama(), prompt(), settings=settings).names() == ["input.0", "model.layers.1.mlp.output"]


def test_only_modules_that_can_match_are_hooked(tmp_path):
    model = llama()
    before = {path: set(vars(module)) for path, module in model.named_modules()}
    with dumpd.record(tmp_path, model, filter=r'match("model\.layers\.1\.mlp\.up", name)'):
        touched = [path for path, module in model.named_modules() if set(vars(module)) != before[path]]
    assert touched == ["", "model.layers.1.mlp.up_proj"]


def test_a_filter_that_matches_nothing_is_a_problem(tmp_path, caplog):
    capture = recorded(tmp_path, llama(), prompt(), settings={"filter": "layerid == 1"})
    assert capture.problems == ["The filter 'layerid == 1' matched nothing."]
    assert "Did you mean 'layer_id'" in caplog.text


def test_a_wrapper_adds_nothing_to_paths(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    plain = recorded(tmp_path, nn.Sequential(mlp()), torch.ones(4)).names()
    assert recorded(tmp_path, nn.Sequential(checkpoint_wrapper(mlp())), torch.ones(4)).names() == plain


def test_modules_inside_compiled_code_are_named_as_a_problem(tmp_path):
    capture = recorded(tmp_path, torch.compile(mlp(), backend="eager"), torch.ones(4))
    assert capture.names() == ["input.0", "output"]
    assert "(0, 1, 2) stayed silent" in capture.problems[0]


def test_modules_under_a_compiled_forward_method_are_named_too(tmp_path):
    class Block(nn.Sequential):
        @torch.compile(backend="eager")
        def forward(self, x):
            return self[0](x)

    assert "(0.0) stayed silent" in recorded(tmp_path, nn.Sequential(Block(nn.Tanh())), torch.ones(4)).problems[0]


def test_a_forward_pass_that_raises_keeps_its_error_and_is_noted(tmp_path):
    model = mlp()
    with dumpd.record(tmp_path, model):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(1, 5))
        model(torch.ones(4))

    capture = dumpd.load(tmp_path)
    assert capture.problems == ["rank 0: step 0: the forward pass raised RuntimeError."]
    assert capture.tags("2.output")[0]["parent"] == ""


def test_an_argument_that_changes_its_kind_is_captured_alike_by_any_filter(tmp_path):
    class Cache:
        pass

    x = torch.ones(2)
    values = [x, Cache(), Cache(), object(), True, (x, None, (x, Cache()), 3), (x,), (1, 2), (), {"a": x}, Cache(), x]
    inner = Function(lambda value, other=None: value)
    model = Function(lambda: [inner(value, other=value) for value in values], inner=inner)

    def entries(text):
        stored, _ = recorded(tmp_path, model, settings={"filter": text}).replicas[0].ranks[0].read_step(0)
        return [each.entry for each in stored]

    # A filter on a tag is asked about each leaf, and one that is settled by name is not.
    assert (settled := entries("")) == entries("recompute is None")
    assert [(each.name, each.opaque) for each in settled if each.call == 5 and each.kind == "output"] == [
        ("inner.output.0", None),
        ("inner.output.1", None),
        ("inner.output.2.0", None),
        ("inner.output.2.1", "Cache"),
        ("inner.output.3", None),
    ]


@pytest.mark.parametrize(
    ("change", "is_lost"),
    [
        (lambda model: setattr(model, "second", nn.Tanh()), True),
        (lambda model: model.second.compile(backend="eager"), True),
        (lambda model: setattr(model, "function", model.first), False),
    ],
    ids=["replaced", "compiled", "not needed"],
)
def test_a_module_that_is_displaced_during_a_capture_is_reported(tmp_path, change, is_lost):
    model = Function(lambda x: model.second(model.first(x)), first=nn.ReLU(), second=nn.ReLU())
    with dumpd.record(tmp_path, model):
        model(torch.ones(4))
        change(model)
        model(torch.ones(4))
    problems = dumpd.load(tmp_path).problems
    assert ["1 selected module (second) could not be followed" in each for each in problems] == [True] * is_lost

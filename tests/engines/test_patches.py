import asyncio
import importlib
import inspect
import itertools
import sys
import textwrap
import traceback

import pytest
import torch
import yaml

import dumpd
from dumpd.core.errors import InvalidValueError
from dumpd.engines.patches import Patcher, read_patches
from tests.support.processes import run_python

_numbers = itertools.count()

PROGRAM = '''\
from __future__ import annotations

import functools
import math

import torch
from torch import nn

seen = []
dumper = "the program's own"


def plain(x, scale=2):
    """Doubles."""
    y = x * scale
    return y


def bare_decorator(function):
    def wrapper(*args):
        return function(*args)

    return wrapper


class Base:
    def method(self, x):
        return x


class Thing(Base):
    __secret = 5

    def method(self, x: Undefined) -> Undefined:
        def inner(z: AlsoUndefined):
            return z

        y = super().method(inner(x)) + self.__secret
        return y

    @staticmethod
    def static(x):
        y = x + 1
        return y

    @classmethod
    def of_class(cls, x):
        y = x + 2
        return y

    @property
    def seven(self):
        y = 7
        return y

    @torch.no_grad()
    @bare_decorator
    @bare_decorator
    def decorated(self, x):
        y = x + 3
        return y

    def text(self):
        y = """a
  b"""
        return y

    def branches(self, x):
        if x > 0:
            x = max(
                x,
                10,
            )
            x += 1
        else:
            x += 1
        return math.floor(1 / x), dumper


@functools.lru_cache
def cached(x):
    y = x + 4
    return y


def make(offset, unused):
    def closure(x):
        y = x + offset
        return y

    return closure


closure = make(6, 0)


async def coroutine(x):
    y = x + 8
    return y


def one_line(x): return x


anonymous = lambda x: x
early = {"plain": plain, "bound": Thing().method}


class Layer(nn.Module):
    def forward(self, x):
        h = x + 1
        return h * 2


def model():
    return nn.Sequential(Layer(), Layer())
'''


class Program:
    """A package on disk, which is imported after its patches are given."""

    def __init__(self, folder):
        self.package, self.refusals, self.file = f"program{next(_numbers)}", [], folder / "patches.yaml"
        (folder / self.package).mkdir()
        (folder / self.package / "__init__.py").touch()
        self.source = folder / self.package / "code.py"
        self.source.write_text(PROGRAM)

    def give(self, *patches):
        whole = [{**patch, "target": f"{self.package}.{patch['target']}"} for patch in patches]
        self.file.write_text(yaml.safe_dump({"patches": whole}))
        return Patcher(read_patches(self.file), self.refusals.append)

    def load(self):
        return importlib.import_module(f"{self.package}.code")

    def patched(self, target, *edits, preamble=None):
        self.give({"target": f"code.{target}", "edits": list(edits), "preamble": preamble})
        return self.load()


@pytest.fixture
def program(tmp_path, monkeypatch):
    made = Program(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return made


SEE = {"match": "return y", "prepend": "seen.append(y)"}


@pytest.mark.parametrize(
    ("target", "call", "expected"),
    [
        ("plain", lambda m: m.early["plain"](1), 2),
        ("Thing.method", lambda m: m.early["bound"](1), 6),
        ("Thing.static", lambda m: m.Thing.static(1), 2),
        ("Thing.of_class", lambda m: m.Thing.of_class(1), 3),
        ("Thing.seven", lambda m: m.Thing().seven, 7),
        ("Thing.decorated", lambda m: m.Thing().decorated(1), 4),
        ("Thing.text", lambda m: m.Thing().text(), "a\n  b"),
        ("cached", lambda m: m.cached(1), 5),
        ("closure", lambda m: m.closure(1), 7),
        ("make", lambda m: m.make(1, 0)(1), 2),
        ("coroutine", lambda m: asyncio.run(m.coroutine(1)), 9),
    ],
)
def test_each_kind_of_function(program, target, call, expected):
    module = program.patched(target, SEE)
    assert (program.refusals, call(module), module.seen) == ([], expected, [expected])
    assert program.source.read_text() == PROGRAM


def test_added_lines_see_private_names_and_may_drop_the_closure(program):
    module = program.patched(
        "Thing.method", {"match": "y = super().method(inner(x)) + self.__secret", "replacement": "y = -self.__secret"}
    )
    assert module.Thing().method(1) == -5


def test_lines_match_and_land_at_any_indentation(program):
    module = program.patched(
        "Thing.branches",
        {"match": "x = max(\nx,\n      10,\n)", "append": "if x:\n    seen.append(x)"},
        {"match": "else:", "append": "seen.append('else')"},
        {"match": "x += 1\nelse:", "replacement": "    x += 2\nelse:"},
        {"match": "if x > 0:", "prepend": "  seen.append('first')\n"},
    )
    assert [module.Thing().branches(x)[0] for x in (1, -2)] == [0, -1]
    assert module.seen == ["first", 10, "first", "else"]


def test_preambles_and_a_second_patch_of_one_function(program):
    module = program.load()
    program.give(
        {"target": "code.plain", "preamble": "import operator", "edits": [SEE]},
        {"target": "code.plain", "edits": [{"match": "seen.append(y)", "append": "y = operator.neg(y)"}]},
        {"target": "code.one_line", "preamble": "seen.append(x)", "edits": []},
    )
    program.give({"target": "code.one_line", "preamble": "seen.append(x)", "edits": []})
    assert (program.refusals, module.plain(1), module.one_line(9), module.seen) == ([], -2, 9, [2, 9])


def test_tracebacks_show_the_files_lines_and_the_added_ones(program):
    module = program.patched("Thing.branches", {"match": "if x > 0:", "prepend": "a = '''\n'''\nassert x != 5, a"})

    def last_frame(x):
        with pytest.raises((ZeroDivisionError, AssertionError)) as raised:
            module.Thing().branches(x)
        return traceback.extract_tb(raised.tb)[-1]

    own, line = last_frame(-1), "return math.floor(1 / x), dumper"
    assert (own.filename, own.line) == (str(program.source), line)
    assert PROGRAM.splitlines()[own.lineno - 1].strip() == line
    assert last_frame(5).line == "assert x != 5, a"
    assert inspect.getsource(module.Layer) in PROGRAM
    assert inspect.getsource(module.model) in PROGRAM


@pytest.mark.parametrize(
    ("target", "edit", "words"),
    [
        (
            "plain",
            {"match": "y = x * scal", "append": "pass"},
            "does not occur|>    15     y = x * scale|16     return y",
        ),
        ("Thing.branches", {"match": "x += 1", "append": "pass"}, "occurs 2 times|else:"),
        ("plain", {"match": "return y", "prepend": "if y"}, "not valid Python|if y"),
        ("plain", {"match": "return y", "prepend": "break"}, "not valid Python"),
        ("plain", {"match": "return y", "prepend": "yield y"}, "`yield`"),
        ("plain", {"match": "return y", "prepend": "dumper.dump('y', scal)"}, "Did you mean 'scale'?"),
        ("plain", {"match": "return y", "prepend": "dumper.configure(enable=True)"}, "no `dumper.configure`"),
        ("plain", {"match": "def plain(x, scale=2):", "replacement": "def plain(x, scale=3):"}, "parameters"),
        ("Thing.branches", {"match": "else:", "replacement": "max = 1\nif x < 0:"}, "binds max"),
        ("Thing.text", {"match": "return y", "prepend": "super().method(1)"}, "Base.method(self"),
        ("closure", {"match": "return y", "prepend": "print(unused)"}, "uses unused of the enclosing function"),
        ("closure", {"match": "return y", "prepend": "offset = 1"}, "assigns to offset"),
        ("Thing.metod", SEE, "Did you mean 'method'?"),
        ("make.closure", SEE, "nested function"),
        ("Thing", SEE, "It is a class"),
        ("anonymous", SEE, "no `def`"),
        ("math.floor", SEE, "only a Python function"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(program, target, edit, words):
    module = program.load()
    functions = [module.plain, module.closure, module.Thing.branches, module.Thing.text]
    before = [function.__code__ for function in functions]
    program.patched(target, edit)
    [refusal] = program.refusals
    assert all(part in refusal for part in (f"code.{target} is refused", *words.split("|"))), refusal
    assert [function.__code__ for function in functions] == before


def test_a_patch_is_applied_whole_or_not_at_all(program):
    module = program.patched("plain", SEE, {"match": "nothing", "append": "pass"})
    assert (module.plain(1), module.seen, len(program.refusals)) == (2, [], 1)


def test_a_file_that_changed_after_its_import_is_refused(program):
    module = program.load()
    program.source.write_text(PROGRAM.replace("x * scale", "x * scale * 100"))
    program.patched("plain", SEE)
    assert "the file has changed" in program.refusals[0]
    assert module.plain(1) == 2


def test_targets_wait_for_their_modules(program):
    patcher = program.give({"target": "code.plain", "edits": [SEE]}, {"target": "coed.plain", "edits": [SEE]})
    assert program.package not in sys.modules
    assert len(patcher.waiting()) == 2
    importlib.import_module(program.package)
    assert patcher.waiting() == [f"{program.package}.code.plain"]
    assert "has no 'coed'" in program.refusals[0]
    program.load()
    assert (patcher.waiting(), len(program.refusals)) == ([], 1)


def test_a_report_that_raises_does_not_reach_the_import(program):
    program.file.write_text(yaml.safe_dump({"patches": [{"target": f"{program.package}.code.no", "edits": []}]}))
    Patcher(read_patches(program.file), lambda message: 1 / 0)
    assert program.load().plain(1) == 2


@pytest.mark.parametrize(
    ("preamble", "call"),
    [
        ("", "dumper.dump"),
        ("from sglang.srt.debug_utils.dumper import dumper", "dumper.dump"),
        ("from sglang.srt.debug_utils.dumper import dumper as d", "d.dump"),
        ("from sglang.srt.debug_utils import dumper", "dumper.dumper.dump"),
        ("import math, sglang.srt.debug_utils.dumper", "sglang.srt.debug_utils.dumper.dumper.dump"),
        ("from dumper import dumper", "dumper.dump"),
    ],
)
def test_dumps_reach_the_capture_with_their_layer(program, tmp_path, preamble, call):
    edit = {"match": "h = x + 1", "append": f"{call}(name='h', value=h, dims='t', dims_grad='t', grafter_extras={{}})"}
    model = program.patched("Layer.forward", edit, preamble=preamble).model()
    with dumpd.record(tmp_path / "capture", model, filter='kind == "manual" and layer_id == 1'):
        assert model(torch.zeros(1)).item() == 6
    capture = dumpd.load(tmp_path / "capture")
    assert (capture.names(), capture.tensor("h", layer_id=1).item()) == (["h"], 3)


def test_the_rest_of_the_dumper(program, tmp_path):
    lines = """
        import types
        dumpd.dump("native", h)
        dumper.dump("unsaved", h, False)
        dumper.set_ctx(phase="decode")
        dumper.dump_dict("items", {"h": h})
        dumper.set_ctx(phase=None)
        dumper.dump_dict("object", types.SimpleNamespace(h=h), side=1)
        dumper.ctx(lambda n: {"n": n})(lambda n: dumper.dump("lazy", lambda: h * n))(3)
        dumper.dump_model(self)
        dumper.step()
    """
    module = program.patched("Layer.forward", {"match": "h = x + 1", "append": textwrap.dedent(lines)})
    layer = module.Layer()
    with dumpd.record(tmp_path / "capture", layer, filter='kind == "manual"'):
        layer(torch.ones(1))
    capture = dumpd.load(tmp_path / "capture")
    assert {tags["name"]: (tags.get("phase"), tags.get("side"), tags.get("n")) for tags in capture.tags()} == {
        "native": (None, None, None),
        "items_h": ("decode", None, None),
        "object_h": (None, 1, None),
        "lazy": (None, None, 3),
    }
    assert (capture.tensor("lazy").item(), module.dumper) == (6, "the program's own")


def test_a_patched_model_still_compiles_whole(program):
    lines = "dumper.set_ctx(a=1)\ndumper.dump('h', h)\ndumper.dump_dict('d', {'h': h})\ndumpd.dump('g', h)"
    model = program.patched("Layer.forward", {"match": "h = x + 1", "append": lines}).model()
    assert program.refusals == []
    assert torch.compile(model, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 6


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "'patches' is required"),
        ("patches: [", "not valid YAML"),
        ("patches: [{target: forward, edits: []}]", "dotted path"),
        ("patches: [{target: __main__.Model.forward, edits: []}]", "Move it to a module"),
        ("patches: [{target: a.b, edits: [], preamble: import}]", "not valid Python"),
        ("patches: [{target: a.b, edits: [{match: x, apend: y}]}]", "Did you mean 'append'?"),
        ("patches: [{target: a.b, edits: [{match: x}]}]", "has no new lines"),
        ("patches: [{target: a.b, edits: [{match: x, append: y, prepend: z}]}]", "prepend and append"),
        ("patches: [{target: a.b, edits: [{match: x, append: y, append: z}]}]", "given twice"),
        ("patches: [{target: a.b, edits: [{match: ' ', append: y}]}]", "is empty"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    (path := tmp_path / "patches.yaml").write_text(text)
    with pytest.raises(InvalidValueError, match=r"patches\.yaml") as refusal:
        read_patches(path)
    assert words in str(refusal.value)


def test_unquoted_code_keeps_what_follows_a_hash(program):
    program.source.write_text("def f(seen):\n    seen.append(1)\n    seen.append(1)  # again\n    return seen\n")
    program.file.write_text(f"""
patches:
  - target: {program.package}.code.f  # a comment
    edits:
      - match: seen.append(1)  # again
        append: seen.append("t h # tp:replicated")
      - match: return seen  # a comment
        prepend: seen.append(1.10)  # a comment
""")
    Patcher(read_patches(program.file), program.refusals.append)
    assert (program.load().f([]), program.refusals) == ([1, 1, "t h # tp:replicated", 1.1], [])


def test_reading_and_waiting_import_neither_torch_nor_a_target(tmp_path):
    (path := tmp_path / "patches.yaml").write_text("patches: [{target: torch.nn.Linear.forward, edits: []}]")
    code = f"""
import sys
from dumpd.engines.patches import Patcher, read_patches
print(Patcher(read_patches({str(path)!r}), print).waiting(), "torch" in sys.modules)
"""
    assert run_python(code) == "['torch.nn.Linear.forward'] False\n"

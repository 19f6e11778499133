import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpd.core.errors import InvalidValueError
from dumpd.protocol.filter_operators import UNKNOWN, Prefix, SlowFilterError
from dumpd.protocol.filters import Filter

TAGS = {"name": "model.layers.3.mlp.output", "layer_id": 3, "step": 4, "kind": "output", "phase": "decode"}
CASES = {
    "": True,
    "layer_id < 2": False,
    "1 < layer_id <= 3": True,
    'layer_id in (0, 3) and search("mlp", name)': True,
    "layer_id not in [3]": False,
    "layer_id in range(1, 8, 2)": True,
    "step % 2 == 0 and not kind == 'input'": True,
    'match("mlp", name)': False,
    r'match("model\.layers\.\d+", name)': True,
    '"mlp" in name': True,
    "missing is None": True,
    "missing < 3 or missing >= 3": False,
    'search(".*", missing)': False,
    "layer_id=[0-3]": True,
    "name=mlp": False,
    "phase=dec.*": True,
    "step % 0 == 0": False,
    "name < 3": False,
    "layer_id > -1": True,
}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_meaning(text, expected):
    assert Filter(text).evaluate(TAGS) is expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("layer_id <", "column"),
        ("__import__('os').getcwd()", "not allowed"),
        ("name.startswith('a')", "not allowed"),
        ("[x for x in name]", "not allowed"),
        ("9 ** 9 ** 9", "not allowed"),
        ('search("(", name)', "regex"),
        ("search(name, 'mlp')", "quoted regex"),
        ("layer_id in range(step)", "whole numbers"),
        ("layer_id=1 and step=2", "=="),
        ("not " * 100 + "step", "nested"),
        ("step or " * 1000 + "step", "longer"),
        ("name=(?x)a{1 000 000}", "repeats too often"),
        ("name=(" + "a" * 1000 + "){1000}", "repeats too often"),
    ],
)
def test_refusal_names_the_cause(text, cause):
    with pytest.raises(InvalidValueError, match=cause):
        Filter(text)


def test_a_runaway_regex_is_stopped():
    with pytest.raises(SlowFilterError):
        Filter('match("(a|aa)+$", name)').evaluate({"name": "a" * 80 + "b"})


def test_a_regex_that_is_slow_on_each_of_many_names_is_stopped_for_good():
    parsed = Filter('match("(a|aa)+$", name)')
    assert parsed.evaluate({"name": "a" * 18 + "b"}) is False
    with pytest.raises(SlowFilterError):
        any(parsed.evaluate({"name": "a" * 18 + "b"}) for _ in range(100_000))
    with pytest.raises(SlowFilterError):
        parsed.evaluate({"name": "b"})


def test_an_ordinary_regex_never_uses_up_its_time():
    parsed = Filter(r'search("layers\.\d+\.(mlp|attn)", name)')
    assert all(parsed.evaluate(TAGS) for _ in range(100_000))


NUMBERS = st.sampled_from(["layer_id", "step", "0", "3", "-1", "step % 2", "layer_id % 3"])
CLAUSES = st.one_of(
    st.builds("{} {} {}".format, NUMBERS, st.sampled_from(["<", "<=", "==", "!=", ">", ">="]), NUMBERS),
    st.builds("{} < {} <= {}".format, NUMBERS, NUMBERS, NUMBERS),
    st.builds(
        "{} {} {}".format, NUMBERS, st.sampled_from(["in", "not in"]), st.sampled_from(["(0, 3)", "range(1, 9, 2)"])
    ),
    st.builds('{}("{}", name)'.format, st.sampled_from(["match", "search"]), st.sampled_from(["a+", "b$", "a|b.", ""])),
    st.sampled_from(['"ab" in name', 'name == "a"', "name is None", "name is not None"]),
)
EXPRESSIONS = st.recursive(
    CLAUSES,
    lambda inner: (
        st.builds("not {}".format, inner)
        | st.builds("({})".format, inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(EXPRESSIONS, st.integers(0, 9), st.integers(0, 9), st.text("ab.", max_size=4))
def test_a_filter_means_what_python_means(text, layer_id, step, name):
    tags = {"layer_id": layer_id, "step": step, "name": name}
    assert Filter(text).evaluate(tags) is bool(eval(text, {"match": re.match, "search": re.search}, tags))


@settings(max_examples=300)
@given(st.text("ab()[]{}|*+?\\.^$,19<>=!#:PRxiV-& ", min_size=1, max_size=20))
def test_any_regex_is_refused_or_evaluates(pattern):
    try:
        assert Filter(f"search({pattern!r}, name)").evaluate({"name": "ab" * 10}) in (True, False)
    except (InvalidValueError, SlowFilterError):
        return


@given(st.text("ab_01 <>=!%(),'\"[].-\\\nnotirge\0", max_size=30))
def test_any_text_is_refused_or_evaluates(text):
    try:
        parsed = Filter(text)
    except InvalidValueError:
        return
    assert parsed.evaluate({"a": 1, "b": "x"}) in (True, False)


@given(st.sampled_from(list(CASES)), st.sampled_from(list(CASES)), st.integers(0, 25), st.booleans())
def test_an_early_decision_agrees_with_the_final_one(first, second, known, negate):
    clauses = [f"({text})" for text in (first, second) if text and "=" not in text.split()[0]] or ["True"]
    parsed = Filter(("not " if negate else "") + " or ".join(clauses))
    early = parsed.evaluate({**TAGS, "name": Prefix(TAGS["name"][:known]), "step": UNKNOWN})
    assert early in (None, parsed.evaluate(TAGS))

"""Over HTTP, `pairs` may be the text of a file that --write-pairs wrote."""

import json

import pytest

from dumpd.comparator.model.option_files import pairs_as_yaml
from dumpd.controller.comparisons.bodies import CompareBody
from dumpd.core.errors import InvalidValueError
from dumpd.protocol.validation import validated

SCALE = [0.5, 1e-05]
RULES = [
    {"target": "1.10", "baseline": ["a.{i}", "b.{i}"], "layers": "3", "columns": "4-7 0-3", "scale": SCALE},
    {"target": "é.output", "baseline": ["c", "d"], "scale": SCALE},
    {"target": "rotary.output", "baseline": None},
]


def pairs_of(given):
    body = validated(CompareBody, {"baseline": "a", "target": "b", "pairs": given})
    return [each.model_dump(exclude_unset=True) for each in body.pairs]


@pytest.mark.parametrize("given", [RULES, pairs_as_yaml(RULES), json.dumps({"pairs": RULES})])
def test_every_form_gives_the_same_rules(given):
    assert pairs_of(given) == RULES


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("pairs.yaml", "No file is read here"),
        ("pairs:\n- target: [a", "'pairs' is not valid YAML at line 2"),
        ("renames: []", "must have the one key `pairs`"),
        ("pairs:\n- {target: a, baselin: b}", "Did you mean 'baseline'"),
        ("pairs: [&a {target: a, baseline: b}, *a]", "has an alias"),
        ("pairs: !!python/object/apply:os.getcwd []", "is not valid YAML"),
    ],
)
def test_bad_text_is_explained(given, said):
    with pytest.raises(InvalidValueError, match=said):
        pairs_of(given)

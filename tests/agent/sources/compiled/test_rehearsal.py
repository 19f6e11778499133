"""Which of the root's values a function that calls it passes through."""

import types
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional

from dumpd.agent.sources.compiled.rehearsal import HIDDEN, rehearse


class Unrunnable(nn.Module):
    def forward(self, *args, **kwargs):
        raise SystemExit


MODEL, X, Y = Unrunnable(), torch.ones(2), torch.zeros(2)
STATE, TURNS = {"x": X}, 0
ENGINE = types.SimpleNamespace(model=MODEL, positions=Y, log=[], state=STATE)


def clear(tensor):
    tensor.zero_()


@torch.no_grad()
def decode(x):
    ENGINE.log.append(x.size(0))
    return {"all": (ENGINE.model.forward(x, use_cache=True).logits,)}


def train(x):
    output = MODEL(x)
    (loss := functional.cross_entropy(output["logits"], Y)).backward()
    return loss, output


def changes_the_input(x):
    clear(x[0])
    return MODEL(x)


def changes_the_output(x):
    output = MODEL(x)
    output.logits *= 2
    return output


def branches(x):
    return MODEL(x) if x.any() else MODEL(Y)


def asks_for_none(x):
    output = MODEL(x)
    return output.logits if output.loss is None else output.loss


def replaces_the_input(x):
    ENGINE.state["x"] = x * 2
    return MODEL(STATE["x"])


def turn():
    global TURNS
    TURNS += 1


def waits_for_a_turn(x):
    while TURNS < 2:
        turn()
    return MODEL(x, turns=TURNS)


def turn_unless(x):
    global TURNS
    TURNS += x is not None


def turns_unseen(x):
    turn_unless(x)
    return MODEL(x, turns=TURNS)


def retries(x):
    while True:
        try:
            return MODEL(x) if x.any() else None
        except:  # noqa: E722
            continue


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "places"),
    [
        (lambda x: MODEL(x), [X], {}, {(): ()}),
        (lambda x: MODEL(x, at=ENGINE.positions, to=x + 1)[0], [X], {"at": Y, "to": HIDDEN}, {}),
        (lambda x: MODEL(x).T, [X], {}, {}),
        (lambda x: MODEL(MODEL(x)), [HIDDEN], {}, {}),
        (nn.Identity().forward, [HIDDEN], {}, {}),
        (train, [X], {}, {(): (1,)}),
        (changes_the_input, [HIDDEN], {}, {(): ()}),
        (changes_the_output, [X], {}, {}),
        (branches, [HIDDEN], {}, {}),
        (asks_for_none, [HIDDEN], {}, {}),
        (replaces_the_input, [HIDDEN], {}, {(): ()}),
        (waits_for_a_turn, [X], {"turns": 2}, {(): ()}),
        (turns_unseen, [HIDDEN], {}, {(): ()}),
        (retries, [HIDDEN], {}, {}),
    ],
)
def test_only_what_is_passed_on_untouched_is_named(function, args, kwargs, places):
    call = rehearse(function, (X,), {}, [MODEL])
    assert [*map(id, call.args)] == [*map(id, args)]
    assert {key: id(each) for key, each in call.kwargs.items()} == {key: id(each) for key, each in kwargs.items()}
    assert (call.places, X.tolist()) == (places, [1, 1])


def test_it_follows_decorators_and_attributes_and_changes_nothing():
    call = rehearse(decode, (X,), {}, [MODEL])
    assert (call.args[0] is X, call.kwargs, ENGINE.log) == (True, {"use_cache": True}, [])
    assert call.result_within({"all": (Y,)})["logits"] is Y


def test_a_batch_may_be_any_mapping():
    assert rehearse(lambda batch: MODEL(**batch), (UserDict(ids=X),), {}, [MODEL]).kwargs["ids"] is X

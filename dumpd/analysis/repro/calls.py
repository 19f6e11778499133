"""Keeps each call of the module at fault, with the baseline's values in the layout that the model gives them."""

import contextlib
import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.runtime.sites import Site
from dumpd.analysis.replay.captured_values import CapturedValues
from dumpd.analysis.replay.forcing import TeacherForcing
from dumpd.analysis.repro import script
from dumpd.analysis.repro.steps import objects_in
from dumpd.store.format.records import Entry

Call = dict[str, Any]
"""As the script reads it: `step`, `args`, `kwargs`, and for each result its `expected` value with a mask."""


class CallLog:
    """Watches one module while the whole model runs.

    The module gets the baseline's inputs, so that once it is mended no error of earlier modules remains.
    """

    def __init__(self, site: Site) -> None:
        self.calls: list[Call] = []
        """They share each object as the first of them found it, so the module itself fills its cache again."""
        self.lacks_inputs = False
        self.own_error = self.targets_error = self.distance_to_target = 0.0
        """The module's worst error here, the target's, and how far the two results are apart."""
        self._site = site
        self._results: list[dict[str, Tensor]] = []
        self._last_step: list[Call] = []
        """The calls of the step at fault, each with its objects as it found them."""
        self._first_copies: dict[int, tuple[object, object]] = {}

    @property
    def is_given_objects(self) -> bool:
        return bool(self._first_copies)

    @contextlib.contextmanager
    def during(
        self, step: int, baseline: CapturedValues | None, target: CapturedValues, *, is_last: bool
    ) -> Iterator[None]:
        found_inputs: list[bool] = []

        def lookup(entry: Entry, own: Tensor) -> Tensor | None:
            if entry.kind == "output":
                self._note_result(entry, own, baseline, target)
                return None
            if baseline is None or "mask" in (entry.alias or entry.name):
                return None
            captured = baseline.in_place_of(entry, own)
            found_inputs.extend([captured is not None] * own.is_floating_point())
            return None if captured is None else _with_strides_of(own, captured)

        def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for each in objects_in((args, kwargs)):
                if id(each) not in self._first_copies:
                    self._first_copies[id(each)] = each, copy.deepcopy(each)
            given, call = {"args": args, "kwargs": kwargs}, {"step": step, "expected": {}}
            shared = {key: first for key, (_, first) in self._first_copies.items()}
            self.calls.append(copy.deepcopy(given, shared) | call)
            self._last_step += [copy.deepcopy(given) | call] if is_last else []
            self._results.append({})

        # The forcing's own hook then goes before this one, and any of the model's own after both.
        hook = self._site.module.register_forward_pre_hook(keep, with_kwargs=True, prepend=True)
        with hook, TeacherForcing([self._site, self._site]).during_a_pass(lookup):
            yield
        self.lacks_inputs = bool(found_inputs) and not any(found_inputs)

    def standing_alone(self, device: str, autocast: str | None) -> list[Call]:
        """Gives the smallest form of the calls in which the module alone gives what it gave inside the model.

        Other layers' parts of a cache can usually go. If the model itself advances the cache, only the last step stays.
        """
        if not self.is_given_objects:
            return self.calls
        held = (tensor for _, first in self._first_copies.values() for tensor in _tensors_in(first))
        hollow = {id(each): each.new_zeros(()).expand(each.shape) for each in held if each.is_floating_point()}
        for calls in (copy.deepcopy(self.calls, hollow), self.calls, self._last_step):
            with contextlib.suppress(Exception):  # The model's code may fail in any way on a form that does not fit.
                results = script.run(self._site.module, copy.deepcopy(calls), device, autocast)
                pairs = zip(results, self._results[-len(calls) :], strict=True)
                torch.testing.assert_close(*zip(*pairs, strict=True), equal_nan=True)
                return calls
        return self.calls

    def _note_result(self, entry: Entry, own: Tensor, baseline: CapturedValues | None, target: CapturedValues) -> None:
        if baseline is None or (found := baseline.with_mask(entry, own)) is None:
            return
        (expected, checked), name = found, entry.name.removeprefix(self._site.prefix)
        self.calls[-1]["expected"][name] = expected, checked
        self._results[-1][name] = own.clone()
        self.own_error = max(self.own_error, script.error_of(own, expected, checked))
        if (targets := target.in_place_of(entry, own)) is not None:
            self.targets_error = max(self.targets_error, script.error_of(targets, expected, checked))
            self.distance_to_target = max(self.distance_to_target, script.error_of(own, targets, checked))


def _with_strides_of(own: Tensor, values: Tensor) -> Tensor:
    """A capture stores values densely, and a kernel may go wrong only on the strides that its caller gives it."""
    strided = copy.deepcopy(own.detach())
    once = tuple(slice(None) if stride else slice(1) for stride in own.stride())  # An expanded axis has one element.
    strided[once] = values[once]
    return strided if torch.equal(strided.nan_to_num(), values.nan_to_num()) else values


def _tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, member: object) -> int | None:
            if isinstance(member, Tensor):
                found.append(member)
                return len(found)
            return None

    Finder(io.BytesIO()).dump(value)
    return found

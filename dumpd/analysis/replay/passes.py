"""Plans the reference's forward passes: each captured call again, or else each sequence whole."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dumpd.agent.runtime.adapters import engine_of
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.pairing import SequenceMatch
from dumpd.comparator.align.tokens.rounds import Round, blocks_of
from dumpd.comparator.align.tokens.runs import Run
from dumpd.comparator.align.tokens.schedule import likeliest_sequences
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Bundle, Place, Side
from dumpd.comparator.pairing.encoders import word_of
from dumpd.core.errors import InvalidValueError
from dumpd.store.format.as_torch import to_tensor

_NO_INPUTS = (
    "has neither token ids nor all of the root's inputs, so there is nothing to run the reference on. "
    "Capture again with a filter that keeps them, such as `module == '' or layer_id < 4`, "
    "or dump the ids as dumpd.dump('input_ids', ids)."
)


@dataclass(frozen=True)
class ForwardPass:
    """One call of the reference, with the round that says which captured tokens it computes."""

    args: list[Any]
    kwargs: dict[str, Any]
    round: Round
    """The capture is this round's baseline, since only a baseline may span many steps. The reference is its target."""


def plan_passes(side: Side, model: nn.Module, options: Options) -> Iterator[ForwardPass]:
    batches, sequences = likeliest_sequences(side)
    places = [place for place in side.places if options.covers(place.step)]
    is_one_call_each = all(len(each.chunks) == 1 and not each.start for each in sequences) and all(
        len(held) <= 1 and all(batch.hints.zigzag is None for batch in held) for held in batches.values()
    )
    if not sequences or (is_one_call_each and places and _call_again(side, places[0], batches[places[0]], model)):
        for place in places:
            if (again := _call_again(side, place, batches[place], model)) is None:
                raise InvalidValueError(f"Step {place.step} of {side.capture.path} {_NO_INPUTS}")
            yield again
        return
    # What came before a cached prefix is unknown, so such a sequence stays a gap.
    wanted = [each for each in sequences if any(options.covers(part.batch.place.step) for part in each.chunks)]
    if wanted and all(each.start for each in wanted):
        raise InvalidValueError(
            f"Every sequence of {side.capture.path} goes on from tokens that were not captured. "
            "Start the capture before the request, and send one whose prefix is not cached."
        )
    if any(each.chunks[0].batch.is_encoding for each in wanted):
        raise InvalidValueError(
            f"{side.capture.path} is of an encoder-decoder that decodes step by step, which a replay cannot repeat. "
            "Record the reference's pass over the same tokens, with decoder_input_ids, and use dumpd compare."
        )
    # Beam search moves sequences between the rows of one prompt, unseen, so only the prompt is certain.
    prompts = Counter(map(_prompt_of, wanted))
    for each in (each for each in wanted if not each.start):
        yield _whole_sequence(each if prompts[_prompt_of(each)] == 1 else Sequence(0, each.chunks[:1]), batches)


def _prompt_of(sequence: Sequence) -> Hashable:
    """A key that is equal for the rows of a padded batch that share a prompt, as beams do.

    Packed sequences each have their own.
    """
    first = sequence.chunks[0]
    return (first.batch, sequence.ids[: len(first.tokens)].tobytes()) if first.batch.grid[0] > 1 else sequence


def _whole_sequence(captured: Sequence, batches: dict[Place, list[Batch]]) -> ForwardPass:
    places = list(dict.fromkeys(part.batch.place for part in captured.chunks))
    tokens, whole = np.arange(captured.end), Sequence(0)
    batch = Batch(Place(places[0].replica, 0), {0}, (1, captured.end), [Run(tokens, 0)], captured.ids)
    whole.add(batch, tokens)
    blocks = blocks_of([SequenceMatch(captured, whole, 0, captured.end)])
    round = Round(places, [batch.place], [each for place in places for each in batches[place]], [batch], blocks)
    return ForwardPass([torch.from_numpy(captured.ids.copy())[None]], {}, round)


def _call_again(side: Side, place: Place, batches: list[Batch], model: nn.Module) -> ForwardPass | None:
    """Rebuilds a step's call from the root's captured inputs. Returns None if they do not suffice for this model."""
    given = [each for each in side.bundles([place])[0] if each.entry.is_of_root("input") and not each.is_handoff]
    tensors = [each.entry for each in given if each.entry.is_tensor]
    # An object passed to a later step is a cache, whose contents were not captured.
    has_state = not batches and place.step > 0 and any(each.entry.opaque for each in given)
    is_flat = any(each.role == "token_ids" and len(each.shape) != 2 for each in tensors)
    root = place.replica.ranks[0].manifest.modules[:1]
    if not tensors or has_state or any(each.entry.dropped or each.call for each in given):
        return None
    # An engine's class may have the name of transformers', and another implementation's arguments another order.
    is_the_same = bool(root) and root[0].module_class == type(model).__name__
    is_the_same &= place.replica.ranks[0].manifest.engine == engine_of(list(model.modules()))
    named = {word_of(each.entry) for each in given[1:] if each.entry.alias and not each.entry.is_placeholder}
    if batches and not is_the_same and (is_flat or not _takes(model, named)):
        return None
    args, kwargs = arguments_of(side, given, {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return None
    return ForwardPass(args, kwargs, Round([place], [place], batches, batches))


def _takes(model: nn.Module, names: set[str]) -> bool:
    """Whether it has such parameters, or hands all its arguments on."""
    parameters = inspect.signature(model.forward).parameters
    return names <= set(parameters) or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())


def arguments_of(side: Side, given: list[Bundle], objects: dict[Bundle, object]) -> tuple[list[Any], dict[str, Any]]:
    """Rebuilds a call from its captured inputs. An opaque one is left out, unless `objects` has one for it."""
    values: dict[str, Any] = {}
    for bundle in (each for each in given if not each.entry.opaque or each in objects):
        *path, last = side.common_name(bundle.entry.name).split(".")[1:]
        holder = values
        for key in path:
            holder = holder.setdefault(key, {})
        holder[last] = objects[bundle] if bundle in objects else _value_of(bundle)
    args = [
        _nested(values.pop(str(at), None)) for at in range(1 + max(map(int, filter(str.isdecimal, values)), default=-1))
    ]
    return args, {key: _nested(value) for key, value in values.items()}


def _value_of(bundle: Bundle) -> Any:
    """The value of one input. Where ranks were given different samples, those are joined into one batch."""
    entry = bundle.entry
    if entry.dtype is None:
        return entry.value
    shards = {shard.entry.checksum: shard for shard in bundle.shards}.values()
    parts = [to_tensor(shard.file.payload(shard.entry), entry.dtype, shard.entry.shape) for shard in shards]
    return torch.cat(parts) if len(parts) > 1 and entry.shape else parts[0]


def _nested(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    members = {key: _nested(member) for key, member in value.items()}
    return tuple(members.values()) if all(map(str.isdecimal, members)) else members

"""Finds out whether two captures are of different implementations, and if so how their values pair."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.model.options import Label, Options
from dumpd.comparator.model.records import Pairs
from dumpd.comparator.pairing.bundles import Bundle, Place, Side
from dumpd.comparator.pairing.matching import pair_bundles
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.comparator.ports.calls import Key, key_of
from dumpd.comparator.ports.confirmation import confirmed
from dumpd.comparator.ports.engines import check_statistics, takes_the_baselines_names
from dumpd.comparator.ports.matches import Claims, Match
from dumpd.comparator.ports.modules import module_links
from dumpd.comparator.ports.port import Lone, Port
from dumpd.comparator.ports.rules import in_words, pinned, rules_of
from dumpd.comparator.ports.samples import MOST_ROWS, SampledRun, Tokens, evenly
from dumpd.comparator.ports.search import Search
from dumpd.comparator.ports.skeleton import Link, Skeleton
from dumpd.comparator.ports.usage import usages
from dumpd.core.wording import counted
from dumpd.store.format.dtypes import Array, epsilon
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_a_setting, role_by_name

ENOUGH_TOKENS = 16
_EXAMPLES = 4
_MOST_HIDDEN = 12
"""A call that hides more matrices than a layer has cannot be held to the error of its inputs."""


def find_port(
    sides: tuple[Side, Side], rounds: Sequence[Round], options: Options, *, is_replay: bool = False
) -> Port | None:
    """Returns None where names pair the two. A replay's frame is its reference, whose values it has to replace."""
    if options.preset == "raw":
        return None
    if any(side.capture.holds_only_statistics for side in sides):
        check_statistics(*sides)
        return None
    if not (options.pairs or _may_differ(*sides)) or (sampled := _sampled(rounds)) is None:
        return None
    places, tokens = sampled
    bundles = [[it for it in side.preview(own) if not it.is_handoff] for side, own in zip(sides, places, strict=True)]
    if not (options.pairs or _names_fail(bundles, sides)):
        return None
    runs = [SampledRun(*each) for each in zip(sides, bundles, tokens, strict=True)]
    keeps_names = takes_the_baselines_names(*sides, options)
    is_baseline = is_replay or keeps_names or _says_more(*sides)
    own, theirs = runs[:: 1 if is_baseline else -1]
    named = [(it.bundles[is_baseline], it.bundles[not is_baseline]) for it in pair_bundles(*bundles) if it.bundles[1:]]
    port = _port(own, theirs, named, options)
    port.keeps_names, port.longest_sequence = keeps_names, _longest_sequence(rounds)
    left, right = ([batch for batch, _ in each] for each in tokens)
    _hide(port, port.pairs(bundles[0], bundles[1], Round(places[0], places[1], left, right))[1])
    return port


def _may_differ(baseline: Side, target: Side) -> bool:
    modules = [{(each.path, each.module_class) for each in side.tree.modules.values()} for side in (baseline, target)]
    return modules[0] != modules[1] or not modules[0]


def _names_fail(bundles: Sequence[list[Bundle]], sides: tuple[Side, Side]) -> bool:
    """Whether each run has tensors of modules that the other lacks, or a module takes or returns other tensors."""
    if {it.entry.name for it in bundles[0]} == {it.entry.name for it in bundles[1]}:
        return False
    pairs = pair_bundles(*bundles)
    lacking, calls = set(), {(it.entry.module, it.entry.kind, it.entry.call) for it in pairs if len(it.bundles) == 2}
    for bundle in (pair.bundles[0] for pair in pairs if len(pair.bundles) == 1):
        entry, other = bundle.entry, sides[bundle.side is sides[0]]
        if entry.kind not in ("input", "output", "manual") or not _is_an_activation(entry):
            continue
        if entry.module is None or (info := other.tree.modules.get(entry.module)) is None:
            lacking.add(bundle.side)
        elif info.module_class != entry.module_class and (entry.module, entry.kind, entry.call) in calls:
            return True
    return len(lacking) == 2


def _is_an_activation(entry: Entry) -> bool:
    return bool(epsilon(entry.dtype or "")) and not is_a_setting(entry)


def _says_more(side: Side, other: Side) -> bool:
    """Whether it has modules where the other has none, or a surer order."""
    left, right = ((not any(it.tree.modules), it.replicas[0].ranks[0].order) for it in (side, other))
    return left < right


def _sampled(rounds: Sequence[Round]) -> tuple[tuple[list[Place], list[Place]], tuple[Tokens, Tokens]] | None:
    """The steps of each side to learn from, and their tokens. The longest prompt serves best."""
    if not (both := [each for each in rounds if each.baseline and each.target]):
        return None
    both.sort(key=lambda each: -(each.token_count or 0))
    blocks = [block for each in both[:ENOUGH_TOKENS] for block in each.by_rows().blocks]
    if not blocks:
        return (both[0].baseline[:1], both[0].target[:1]), ([], [])
    blocks.sort(key=lambda each: -len(each.target_tokens))
    tokens = list[tuple[Batch, Array]](), list[tuple[Batch, Array]]()
    for block in blocks:
        is_alike = all(block.side(at)[0].ranks == blocks[0].side(at)[0].ranks for at in (0, 1))
        is_alike &= all(block.side(at)[0].place.replica is blocks[0].side(at)[0].place.replica for at in (0, 1))
        if is_alike and sum(len(each) for _, each in tokens[0]) < ENOUGH_TOKENS:
            for at, side in enumerate(tokens):
                side.append((block.side(at)[0], block.side(at)[1][evenly(len(block.target_tokens), MOST_ROWS)]))
    left, right = (sorted({batch.place for batch, _ in side}, key=lambda place: place.step) for side in tokens)
    return (left, right), tokens


def _longest_sequence(rounds: Sequence[Round]) -> int:
    both = (each for each in rounds if each.baseline and each.target)
    blocks = (block for each in both for block in each.by_rows().blocks if block.target.ids is not None)
    return max((int(each.target.position[each.target_tokens].max(initial=-1)) + 1 for each in blocks), default=0)


def _port(frame: SampledRun, other: SampledRun, named: Sequence[tuple[Bundle, Bundle]], options: Options) -> Port:
    values = ((frame.by_keys.get((key_of(own),)), other.by_keys.get((key_of(theirs),))) for own, theirs in named)
    search = Search(frame, other, {a: b for a, b in values if a and b}, pinned(options.pairs, frame, other))
    skeleton = Skeleton(frame, other, confirmed(search.proposals(), search.floor), search.floor)
    is_found = {it.value.keys[0] for it in skeleton.matches}
    extra = [each for each in named if _pairs_by_name(*each) and key_of(each[0]) not in is_found]
    links: dict[Key, list[Link]] = {}
    for link in skeleton.links([*extra, *_batch_pairs(frame, other, extra)]):
        links.setdefault(link.key, []).append(link)
    every = [link for own in links.values() for link in own]
    used = usages(frame, other, skeleton.matches, every)
    tensors = [each for each in frame.values if not each.is_a_sum]
    label = frame.side.label
    found = sum(each.keys[0] in used[0].links for each in tensors)
    # After a fault, a value may be compared with another's counterpart. That shows the fault, but is no rule to keep.
    claims = Claims(search.floor, skeleton.matches)
    sure = [each for each in skeleton.matches if not claims.has_a_rival(each, times=1)]
    record = Pairs(found, len(tensors), rules_of(sure, label), _examples(sure, label))
    trees = copy.copy(frame.side.tree), other.side.tree
    if other.side.tree.fused:
        trees[0].fused = trees[0].fused | skeleton.inlined
    port = Port(label, links, used, trees, list(module_links(frame, other, skeleton, search.floor)), record)
    port.notes = list(_notes(record, label, has_too_few_rows=search.has_too_few_rows))
    return port


def _pairs_by_name(own: Bundle, theirs: Bundle) -> bool:
    """What values cannot pair: what describes the batch, a dumped or returned plain value, and gradients."""
    entry = own.entry
    if entry.is_placeholder or theirs.entry.is_placeholder:
        return False
    is_plain = entry.module is None or (entry.is_of_root("output") and not entry.is_tensor)
    return bool(entry.role or theirs.entry.role) or is_plain or (entry.is_backward and entry.is_per_weight)


def _batch_pairs(
    frame: SampledRun, other: SampledRun, known: Sequence[tuple[Bundle, Bundle]]
) -> Iterator[tuple[Bundle, Bundle]]:
    """The ids, wherever the frame passes them on, and the positions that each side's first module is given."""
    paired = {own for own, _ in known}
    for ids, theirs in (each for each in known if each[0].entry.role == "token_ids"):
        contents = [each.entry.checksum for each in ids.shards]
        copies = (it for it in frame.bundles if it.entry.kind == "input" and it.entry.module and it not in paired)
        yield from ((it, theirs) for it in copies if [each.entry.checksum for each in it.shards] == contents)
    own, others = (next(filter(_is_positions, run.bundles), None) for run in (frame, other))
    if own and others and own not in paired:
        yield own, others


def _is_positions(bundle: Bundle) -> bool:
    entry = bundle.entry
    return entry.is_tensor and role_by_name(name := entry.alias or entry.name) == "positions" and "cache" not in name


def _hide(port: Port, every_lone: Sequence[Lone]) -> None:
    """Tells the frame's tree which calls stand for much that is not compared."""
    hidden: Counter[tuple[bool, str | None]] = Counter()
    for lone in every_lone:
        bundle = lone.pair.bundles[0]
        if lone.fed and bundle.entry.is_main_output and _has_a_matrix(bundle.side.tree, bundle.entry):
            hidden[lone.pair.target is None, lone.fed[0].entry.maker] += 1
    port.trees[0].hidden = {module or "": count for (_, module), count in hidden.items() if count > _MOST_HIDDEN}


def _has_a_matrix(tree: ModuleTree, entry: Entry) -> bool:
    return any(len(shape) > 1 for shape in tree.weights_of(entry))


def _examples(matches: Sequence[Match], frame: Label) -> list[str]:
    """A factor comes first, since it is the convention that a user is least likely to have meant."""
    made = rules_of([each for each in matches if each.value is each.sample.holders[0]], frame)
    made.sort(key=lambda rule: ("scale" not in rule, list not in map(type, rule.values()), "layers" not in rule))
    return [in_words(rule, frame) for rule in made if rule["baseline"] != rule["target"]][:_EXAMPLES]


def _notes(record: Pairs, frame: Label, *, has_too_few_rows: bool) -> Iterator[str]:
    if has_too_few_rows and record.found < record.total:
        yield (
            "There are too few tokens to tell which columns of a fused or permuted tensor are which, so those were not "
            f"paired. Send a prompt of at least {ENOUGH_TOKENS} different tokens."
        )
    yield (
        f"{record.found:,} of the {frame}'s {record.total:,} tensors were paired by value, under "
        f"{counted(len(record.rules), 'rule')} that --write-pairs saves."
    )

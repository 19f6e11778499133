"""Applies a filter to a model: once per module when arming, and as little as possible per tensor."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from torch import Tensor

from dumpd.agent.runtime.sites import IN_COMPILED_CODE, Site
from dumpd.core.wording import counted, listing, suggestion
from dumpd.protocol.filter_operators import UNKNOWN, Prefix
from dumpd.protocol.filters import BUILT_IN_TAGS, Filter
from dumpd.protocol.settings import Settings
from dumpd.store.format.records import Entry, Role
from dumpd.store.format.roles import last_word, role_by_name


def role_of(name: str, value: Any, *, is_first_input: bool = False) -> Role | None:
    """Says which token metadata a root input or a dumped value is, if any. The filter does not apply to those."""
    if not isinstance(value, Tensor | list | str):
        return None
    if last_word(name) == "attention_mask" and getattr(value, "ndim", 0) != 2:
        return None
    is_integer = str(getattr(value, "dtype", "")) in ("torch.int32", "torch.int64")
    return role_by_name(name) or ("token_ids" if is_first_input and is_integer else None)


class TensorSelector:
    """Answers, for one rank, which modules, tensors and steps a capture's filter selects."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self._filter = Filter(settings.filter)
        self._settings = settings
        self._rank = rank
        self._user_tags = self._filter.tags - BUILT_IN_TAGS
        self._open_tags = dict.fromkeys(self._user_tags, UNKNOWN)
        self._by_name: dict[str, bool | None] = {}
        self.uses_step = "step" in self._filter.tags
        self.keeps_final_weights = settings.params and settings.trigger is None and settings.request_id is None
        self.may_skip = self.uses_step and settings.runs_for_long
        self._all_open = dict.fromkeys(self._filter.tags, UNKNOWN)

    def skips(self, step: int | None) -> bool:
        """Whether a long capture leaves this step out altogether, token ids too. All ranks decide alike."""
        return self.may_skip and step is not None and self._filter.evaluate({**self._all_open, "step": step}) is False

    def can_match(self, site: Site) -> bool:
        """Returns False only if no tensor of this module can match, whatever its name, step and tags."""
        return self.can_match_operators(site) or any(
            self._ahead_of_time(site, kind, Prefix(site.prefix + side), self._open_tags) is not False
            for side in ("input", "output")
            for kind in (side, *["grad"] * self._settings.grads)
        )

    def looks_into(self, site: Site) -> bool:
        """Whether it is sought in compiled code, which shows neither gradients nor the operators that it has fused."""
        is_enough = not (self._settings.grads or self._settings.ops)
        return site.obstacle == IN_COMPILED_CODE and is_enough and self.can_match(site)

    def can_match_operators(self, site: Site) -> bool:
        name = Prefix(f"{site.prefix}op.")
        return self._settings.ops and self._ahead_of_time(site, "op", name, self._open_tags) is not False

    def is_likely_to_match(self, site: Site) -> bool:
        return self._matches_usual_names(site, self._open_tags)

    def selects_module(self, site: Site) -> bool:
        return self.is_likely_to_match(site) or self._matches_a_weight(site, self._open_tags)

    def decide(self, site: Site, kind: str, name: str) -> bool | None:
        """Whether a module's tensor is selected, or None if that depends on its step or tags."""
        try:
            return self._by_name[name]
        except KeyError:
            return self._by_name.setdefault(name, self._ahead_of_time(site, kind, name, self._open_tags))

    def selects(self, entry: Entry, step: int | None) -> bool:
        """Whether the entry is selected.

        `step` is None until the window is sealed, and is then taken to match. The writer asks again once it knows the
        number.
        """
        return self._filter.evaluate(entry.filter_tags(UNKNOWN if step is None else step, self._rank)) is not False

    def matching(self, sites: list[Site], tags_in_use: Iterable[str]) -> Iterator[Site]:
        tags = {**self._open_tags, **dict.fromkeys(self._unset_tags(tags_in_use))}
        return (site for site in sites if self._matches_usual_names(site, tags) or self._matches_a_weight(site, tags))

    def warnings(self, sites: list[Site], tags_in_use: list[str]) -> list[str]:
        if any(self.matching(sites, tags_in_use)):
            return list(self.blind_spots(sites))
        warning = (
            f"The filter {self._filter.text!r} matches nothing among the model's {counted(len(sites), 'module')}, "
            "unless it is meant for dumpd.dump() calls or for keys of a module's result."
        )
        for kind, key in (("grad", "grads"), ("param", "params"), ("optimizer", "params"), ("op", "ops")):
            if not getattr(self._settings, key) and kind in self._filter.text.replace("'", '"').split('"'):
                warning += f' The kind {kind!r} needs "{key}": true.'
        if "op" in (unset := self._unset_tags(tags_in_use)):
            warning += """ The tag 'op' needs "ops": true."""
        for tag in sorted(unset - {"op"}):
            warning += f" No dumpd.context() has set the tag {tag!r}.{suggestion(tag, BUILT_IN_TAGS)}"
        return [warning]

    def blind_spots(self, sites: list[Site]) -> Iterator[str]:
        """Names the selected modules whose calls cannot be seen."""
        hidden = [
            site for site in sites if site.obstacle and self.is_likely_to_match(site) and not self.looks_into(site)
        ]
        for obstacle in dict.fromkeys(site.obstacle for site in hidden):
            paths = [site.info.path for site in hidden if site.obstacle == obstacle]
            yield f"{counted(len(paths), 'selected module')} ({listing(paths, 4)}) cannot be captured: {obstacle}."

    def _unset_tags(self, tags_in_use: Iterable[str]) -> Set[str]:
        return self._user_tags.difference(tags_in_use, ["recompute"], ["op"] * self._settings.ops)

    def _matches_usual_names(self, site: Site, tags: Mapping[str, Any]) -> bool:
        inputs = ("0", "1", *site.parameters, *site.keywords)
        names = [("output", ""), ("output", ".0"), ("output", ".1"), *(("input", f".{key}") for key in inputs)]
        if not site.info.path:
            names.append(("output", ".logits"))
        usual = [(kind, kind + end) for kind, end in names]
        usual += [("grad", f"{name}.grad") for _, name in usual if self._settings.grads]
        usual += [("op", f"op.aten.{name}.output") for name in ("mm", "add") if self._settings.ops]
        return any(self._ahead_of_time(site, kind, site.prefix + name, tags) is not False for kind, name in usual)

    def _matches_a_weight(self, site: Site, tags: Mapping[str, Any]) -> bool:
        names = [site.prefix + name for name, _ in site.own_weights()] if self._settings.params else []
        kinds = (("param", ""), ("grad", ".grad"), ("optimizer", ".optimizer.exp_avg"))
        return any(
            self._ahead_of_time(site, kind, name + end, tags) is not False for name in names for kind, end in kinds
        )

    def _ahead_of_time(self, site: Site, kind: str, name: str | Prefix, tags: Mapping[str, Any]) -> bool | None:
        info = site.info
        entry = Entry("", kind, 0, info.path, info.module_class, info.layer_id)
        return self._filter.evaluate({**tags, **entry.filter_tags(UNKNOWN, self._rank), "name": name})

"""Applies a filter to a model: once per module when arming, and as little as possible per tensor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from dumpd.agent.sites import Site
from dumpd.protocol.filter_operators import UNKNOWN, Prefix
from dumpd.protocol.filters import BUILT_IN_TAGS, Filter
from dumpd.protocol.names import counted, listing, suggestion
from dumpd.store.records import Entry, Role
from dumpd.store.roles import last_word, role_by_name


def role_of(name: str, value: Any, *, is_first_input: bool = False) -> Role | None:
    """What a root input or a dumped value tells about tokens. Such values are kept whatever the filter says."""
    if not isinstance(value, Tensor | list | str):
        return None
    if last_word(name) == "attention_mask" and getattr(value, "ndim", 0) != 2:
        return None
    is_integer = str(getattr(value, "dtype", "")) in ("torch.int32", "torch.int64")
    return role_by_name(name) or ("token_ids" if is_first_input and is_integer else None)


class Selection:
    def __init__(self, text: str, rank: int) -> None:
        self._filter = Filter(text)
        self._rank = rank
        self._user_tags = self._filter.tags - BUILT_IN_TAGS
        self._open_tags = dict.fromkeys(self._user_tags, UNKNOWN)
        self._by_name: dict[str, bool | None] = {}
        self.uses_step = "step" in self._filter.tags

    def can_match(self, site: Site) -> bool:
        """False only if no tensor of this module can match, whatever its name, step and tags."""
        return any(
            self._ahead_of_time(site, kind, Prefix(site.prefix + kind), self._open_tags) is not False
            for kind in ("input", "output")
        )

    def is_likely_to_match(self, site: Site) -> bool:
        return self._matches_usual_names(site, self._open_tags)

    def decide(self, site: Site, kind: str, name: str) -> bool | None:
        """Whether a module's tensor is selected, or None if that depends on its step or tags."""
        try:
            return self._by_name[name]
        except KeyError:
            return self._by_name.setdefault(name, self._ahead_of_time(site, kind, name, self._open_tags))

    def selects(self, entry: Entry, step: int | None) -> bool:
        """A step is None until the window is sealed. It is then taken to match, and the writer asks again."""
        return self._filter.evaluate(entry.filter_tags(UNKNOWN if step is None else step, self._rank)) is not False

    def matching(self, sites: list[Site], tags_in_use: Iterable[str]) -> Iterator[Site]:
        tags = {**self._open_tags, **dict.fromkeys(self._user_tags.difference(tags_in_use))}
        return (site for site in sites if self._matches_usual_names(site, tags))

    def warnings(self, sites: list[Site], tags_in_use: list[str]) -> list[str]:
        unset = self._user_tags.difference(tags_in_use)
        if any(self.matching(sites, tags_in_use)):
            return list(self.blind_spots(sites))
        warning = (
            f"The filter {self._filter.text!r} matches nothing among the model's {counted(len(sites), 'module')}, "
            "unless it is meant for dumpd.dump() calls or for keys of a module's result."
        )
        for tag in sorted(unset):
            warning += f" No dumpd.context() has set the tag {tag!r}.{suggestion(tag, BUILT_IN_TAGS)}"
        return [warning]

    def blind_spots(self, sites: list[Site]) -> Iterator[str]:
        """Names the selected modules whose calls cannot be seen."""
        hidden = [site for site in sites if site.obstacle and self.is_likely_to_match(site)]
        for obstacle in dict.fromkeys(site.obstacle for site in hidden):
            paths = [site.info.path for site in hidden if site.obstacle == obstacle]
            yield f"{counted(len(paths), 'selected module')} ({listing(paths, 4)}) cannot be captured: {obstacle}."

    def _matches_usual_names(self, site: Site, tags: Mapping[str, Any]) -> bool:
        inputs = ("0", "1", *site.parameters, *site.keywords)
        names = [("output", ""), ("output", ".0"), ("output", ".1"), *(("input", f".{key}") for key in inputs)]
        if not site.info.path:
            names.append(("output", ".logits"))
        return any(self._ahead_of_time(site, kind, site.prefix + kind + end, tags) is not False for kind, end in names)

    def _ahead_of_time(self, site: Site, kind: str, name: str | Prefix, tags: Mapping[str, Any]) -> bool | None:
        info = site.info
        entry = Entry("", kind, 0, info.path, info.module_class, info.layer_id)
        return self._filter.evaluate({**tags, **entry.filter_tags(UNKNOWN, self._rank), "name": name})

"""The numbers and words that a model has before any request comes, and that therefore say nothing of one."""

import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from dumpd.agent.runtime.plain_data import NOT_PLAIN, plain_data
from dumpd.agent.runtime.sites import Site

_USUAL = (0, 1, -1, "prefill", "decode", "extend", "draft", "verify")


def vocabulary_of(sites: list[Site], filter_text: str) -> frozenset[object]:
    """Constants of the modules' code, their numeric attributes, their configuration, and what the filter names."""
    found: set[object] = {*_USUAL, *(str(each) for each in vars(torch).values() if isinstance(each, torch.dtype))}
    found.update(word for _, word in re.findall(r"""(["'])(.*?)\1""", filter_text))
    found.update(map(int, re.findall(r"\d{1,18}", filter_text)))
    configs = {}
    for site in sites:
        attributes = vars(site.module)
        found.update(each for each in (site.info.layer_id, *attributes.values()) if type(each) in (int, float))
        configs[id(attributes.get("config"))] = attributes.get("config")
    for module_class in {type(site.module) for site in sites}:
        forward = inspect.unwrap(inspect.getattr_static(module_class, "forward"))
        found.update(_scalars(getattr(forward, "__code__", None)))
    for config in configs.values():
        found.update(_scalars(list(getattr(config, "__dict__", {}).values())))
    return frozenset(found)


def _scalars(value: Any) -> Iterator[object]:
    if isinstance(value, CodeType):
        yield from _scalars(value.co_consts)
    elif type(value) in (list, tuple):
        for each in value:
            yield from _scalars(each)
    elif type(value) is dict:
        yield from _scalars(list(value.values()))
    elif (data := plain_data(value)) is not NOT_PLAIN and not isinstance(data, list):
        yield data

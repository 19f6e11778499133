"""Reads in the source of one of Inductor's kernels, C++ or Triton, which arguments each result is computed from."""

import functools
import re
from typing import NamedTuple

_POINTER = re.compile(r"\b(?:(?:in_out|in|out)_ptr\d+|arg_[A-Z]\w*|ws_ptr)\b")
_SIGNATURE = re.compile(r'(?:^extern "C"[^(]*|^def \w+)\(([^)]*)\)', re.MULTILINE)
_NEXT_LOOP = re.compile(r"auto tmp0 =|(?:el)?if pid\b")
"""A kernel may hold loops that have nothing in common. C++ numbers each one's values anew, and Triton branches."""
_LOADS = re.compile(r"(?:auto )?_?tmp\w*(?:\[\w+\])? =|\w+ = tl\.(?!store)|transpose_mxn<.*>\(\w*out_ptr")


class Flow(NamedTuple):
    """One store of a kernel."""

    written: str
    read: frozenset[str]


class Kernel(NamedTuple):
    """A kernel's tensors, by the names of its parameters."""

    parameters: tuple[str, ...]
    flows: tuple[Flow, ...]
    weight: frozenset[str] | None
    """If it is a matrix product, the parameters from which it takes or computes its second operand."""


@functools.lru_cache(maxsize=4096)
def read_kernel(code: str) -> Kernel | None:
    if not (signatures := list(_SIGNATURE.finditer(code))):  # Helpers come before the kernel itself.
        return None
    body = code[signatures[-1].end() :]
    flows, read, unstored = list[Flow](), set[str](), set[str]()
    for line in map(str.strip, body.splitlines()):
        if _NEXT_LOOP.match(line):
            read = set(unstored)
        for name in _POINTER.findall(line):
            if "out_ptr" in name and not _LOADS.match(line):
                flows.append(Flow(name, frozenset(read)))
                unstored = set()
            else:
                read.add(name)
                unstored.add(name)
    return Kernel(tuple(_POINTER.findall(signatures[-1][1])), tuple(dict.fromkeys(flows)), _weight_in(body))


def is_a_product(code: str) -> bool:
    """Whether it is made from one of the templates for two matrices, or two batches of them."""
    return "tl.dot(" in code and "arg_Q" not in code and re.search(r"^ +K = ", code, re.MULTILINE) is not None


def _weight_in(body: str) -> frozenset[str] | None:
    if not is_a_product(body):
        return None
    loaded = frozenset(_POINTER.findall(body[: body.index("tl.dot(")])) - {"ws_ptr"}
    return frozenset({"arg_B"}) if "arg_B" in loaded else loaded - {"arg_A"}

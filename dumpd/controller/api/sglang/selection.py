"""SGLang's keys that say what is dumped. They are kept in a job's settings, and read back from there."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from dumpd.core.errors import ConflictError
from dumpd.core.wording import shortened
from dumpd.protocol.filters import Filter
from dumpd.protocol.settings import Settings
from dumpd.protocol.sglang import HOOK_PREFIX, IMPLIED_TAGS, PARAM_PREFIX, without_methods

_IS_WEIGHT = f"""sglang("match('{PARAM_PREFIX}', name)")"""
_IS_HOOK = f"""sglang("match('{HOOK_PREFIX}', name)")"""

# Each is joined to the filter with `and`. `off` and `core` select the same, and are spelled apart to be read back.
_NO_VALUES = 'kind in ("grad", "param")'
_NO_WEIGHTS = 'kind != "param"'
_NO_GRADS = f'(kind != "grad" or {_IS_WEIGHT})'
_NO_WEIGHT_GRADS = f'not (kind == "grad" and {_IS_WEIGHT})'
_NO_STATE = 'kind != "optimizer"'
_MODES = {
    "core": f'not (kind in ("input", "output") or {_IS_HOOK})',
    "off": f'not ({_IS_HOOK} or kind in ("input", "output"))',
}
_CLAUSES = (_NO_VALUES, _NO_WEIGHTS, _NO_GRADS, _NO_WEIGHT_GRADS, _NO_STATE, *_MODES.values())
_COMPOSED = re.compile(
    r"""sglang\(('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\)"""
    + "".join(f"( and {re.escape(clause)})?" for clause in _CLAUSES)
)


@dataclass(frozen=True)
class SglangSelection:
    """SGLang's keys for what is dumped, with their translation to and from dumpd's settings."""

    filter: str | None
    enable_value: bool
    enable_grad: bool
    enable_model_value: bool
    enable_model_grad: bool
    non_intrusive_mode: str

    @classmethod
    def of(cls, settings: Settings) -> "SglangSelection":
        text, clauses = settings.filter, set()
        if composed := _COMPOSED.fullmatch(text):
            text = ast.literal_eval(composed[1])
            clauses = {clause for clause, found in zip(_CLAUSES, composed.groups()[1:], strict=True) if found}
        return cls(
            filter=text or None,
            enable_value=_NO_VALUES not in clauses,
            enable_grad=settings.grads and _NO_GRADS not in clauses,
            enable_model_value=settings.params and _NO_WEIGHTS not in clauses,
            enable_model_grad=settings.params and _NO_WEIGHT_GRADS not in clauses,
            non_intrusive_mode=next((mode for mode, clause in _MODES.items() if clause in clauses), "all"),
        )

    def as_settings(self) -> dict[str, Any]:
        grads, params = self.enable_grad or self.enable_model_grad, self.enable_model_value or self.enable_model_grad
        applies = {
            _NO_VALUES: not self.enable_value,
            _NO_WEIGHTS: params and not self.enable_model_value,
            _NO_GRADS: grads and not self.enable_grad,
            _NO_WEIGHT_GRADS: (grads or params) and not self.enable_model_grad,
            _NO_STATE: params,
            **{clause: mode == self.non_intrusive_mode for mode, clause in _MODES.items()},
        }
        text, clauses = self.filter or "", [clause for clause in _CLAUSES if applies[clause]]
        if clauses or _depends_on_dialect(text):
            text = " and ".join([f"sglang({text!r})", *clauses])
        return {"filter": text, "params": params, "grads": grads}


def refuse_to_reread(settings: Settings) -> None:
    """A filter over dumpd's names would select other tensors once it is read over SGLang's."""
    if not _COMPOSED.fullmatch(settings.filter) and _depends_on_dialect(settings.filter):
        raise ConflictError(
            f"The filter {shortened(settings.filter)} was set through /configure, and uses dumpd's names. "
            "Send a 'filter' along with these keys, or null for none."
        )


def _depends_on_dialect(text: str) -> bool:
    plain = without_methods(text)
    return plain != text or "sglang" in text or not Filter(plain).tags.isdisjoint({"name", *IMPLIED_TAGS})

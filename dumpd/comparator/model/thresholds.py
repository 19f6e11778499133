"""A user's own rule for passing, such as `rel <= 1e-3 or max_abs <= 1e-4`."""

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened, suggestion
from dumpd.protocol.filters import Filter, FilterSyntaxError

_FIGURES = ("rel", "max_abs", "mean_abs", "rel_l2", "cosine")
_FORM = f"Compare {', '.join(_FIGURES)} with numbers, and join with `and` or `or`: rel <= 1e-3 or max_abs <= 1e-4."


class Predicate:
    """A condition on a tensor's figures, written in the filter language."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._filter = Filter(text)
        except FilterSyntaxError as error:
            raise InvalidValueError(f"The predicate {shortened(text)} is not valid: {error.fault}. {_FORM}") from None
        for name in sorted(self._filter.tags.difference(_FIGURES)):
            raise InvalidValueError(
                f"The predicate {shortened(text)} names {shortened(name)}.{suggestion(name, _FIGURES)} {_FORM}"
            )
        if not (self._filter.tags and any(sign in text for sign in ("<", ">", "=="))):
            raise InvalidValueError(f"The predicate {shortened(text)} compares nothing. {_FORM}")

    def holds(self, **figures: float) -> bool:
        return bool(self._filter.evaluate(figures))

"""A rule that says which tensors of two implementations pair, as the option `pairs` holds it."""

import itertools
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol.validation import UserInput

_RANGE = re.compile(r"(\d{1,8})(?:-(\d{1,8}))?")
_MOST_NUMBERS = 2**22


def numbers_in(text: str) -> list[int]:
    """Reads `0-3 8` as 0, 1, 2, 3 and 8."""
    found = [_RANGE.fullmatch(word) for word in text.replace(",", " ").split()]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in found if each]
    if not (found and all(found) and all(ranges)) or sum(map(len, ranges)) > _MOST_NUMBERS:
        raise InvalidValueError(
            f"{shortened(text)} in a pair is not valid. Write numbers and ranges, as in '0-63 128'."
        )
    return [number for each in ranges for number in each]


def as_ranges(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda it: it[1] - it[0]))
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def _checked(text: str) -> str:
    numbers_in(text)
    return text


_Numbers = Annotated[str, BeforeValidator(lambda it: str(it) if type(it) is int else it), AfterValidator(_checked)]
_Names = str | list[str] | None


class PairRule(UserInput):
    """Says which of the baseline's tensors pair with which of the target's.

    One side has one name. The other has one, or a list of those that are laid side by side, or null for none.
    """

    target: _Names = Field(description="A tensor's name. `a + b` is the sum of two that a call passes together.")
    baseline: _Names = Field(description="Likewise. {i} is a layer's number, and {i-1} that of the one before.")
    layers: _Numbers | None = Field(default=None, description="The values of i, as in 0-31.")
    columns: _Numbers | None = Field(
        default=None, description="Which of the listed tensors' columns to take, in order."
    )
    scale: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, description="One for each listed tensor.")

    @model_validator(mode="after")
    def _has_one_list(self) -> "PairRule":
        lists = [each for each in (self.target, self.baseline) if isinstance(each, list)]
        if not any(isinstance(each, str) for each in (self.target, self.baseline)):
            raise InvalidValueError(f"A pair needs one name on one side: {shortened(self.target)} has none.")
        if (self.columns or self.scale) and not (lists and len(self.scale or lists[0]) == len(lists[0])):
            raise InvalidValueError(
                f"The pair of {shortened(self.target)} has columns or a scale, so write the tensors that they are of "
                "as a list, as in [name], and give one scale for each."
            )
        return self

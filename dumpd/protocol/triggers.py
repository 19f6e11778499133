"""The `trigger` setting: what a capture waits for before it saves anything."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened, suggestion
from dumpd.protocol.validation import UserInput

Condition = Literal["nonfinite", "nan", "inf", "min", "max", "mean", "norm", "zeros"]

_HOW = (
    'Give "nan", "inf" or "nonfinite" for both, or a statistic to watch: "min", "max", "mean", "norm" or "zeros". '
    'Join several with commas, or give keys, as in {"when": "nan,norm", "keep": 8}.'
)


class Trigger(UserInput):
    """The conditions that a capture waits for, and how many steps it saves once one of them holds."""

    when: list[Condition] = Field(default=["nonfinite"], description="Fire when any of these holds.")
    keep: Annotated[int, Field(gt=0, le=1000)] = Field(
        default=4, description="How many steps to save, ending with the one that fired."
    )
    sigmas: Annotated[float, Field(gt=0)] = Field(
        default=8.0, description="How many standard deviations a statistic must be from its history."
    )
    history: Annotated[int, Field(ge=2, le=1_000_000)] = Field(
        default=20, description="How many steps a statistic is watched before it can fire."
    )

    @field_validator("when", mode="before")
    @classmethod
    def _conditions_are_known(cls, value: Any) -> Any:
        names = value.replace(",", " ").split() if isinstance(value, str) else value
        if not (isinstance(names, list | tuple) and names):
            raise InvalidValueError(f"The trigger cannot wait for {shortened(value)}. {_HOW}")
        for name in names:
            if name not in get_args(Condition):
                nearest = suggestion(str(name).lower(), get_args(Condition))
                raise InvalidValueError(f"The trigger has no condition {shortened(name)}.{nearest} {_HOW}")
        return list(dict.fromkeys(names))


def spelled_out(trigger: Any) -> Any:
    """A trigger may be given as its conditions alone."""
    return trigger if trigger is None or isinstance(trigger, dict | Trigger) else {"when": trigger}

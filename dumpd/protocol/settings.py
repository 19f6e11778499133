"""The capture settings, shared by the controller, the agents and `record`."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from dumpd.core.errors import InvalidValueError
from dumpd.protocol.filters import Filter
from dumpd.protocol.names import check_name
from dumpd.protocol.triggers import Trigger, spelled_out
from dumpd.protocol.validation import UserInput

# Agents apply these to a live capture that sets no limit, so that a lost controller cannot leave it on.
DEFAULT_STEPS = 10_000
DEFAULT_MAX_BYTES = 8 * 2**30
DEFAULT_MAX_SECONDS = 3600.0
DEFAULT_WATCH_SECONDS = 86_400.0
"""Statistics and triggers are meant to run for long, and have no default limit on steps."""

Count = Annotated[int, Field(gt=0, lt=2**63)]

_NOT_FOR_ONE_REQUEST = {
    "grads": ("a gradient depends on the whole batch", "false"),
    "trigger": ("a trigger keeps the steps before it fired, whatever they held", "null"),
}


class Settings(UserInput):
    """What a capture keeps, and when it stops."""

    enable: bool = Field(default=False, description="Whether a capture is running.")
    filter: str = Field(default="", description="Which tensors to keep, such as `layer_id < 2`. Empty keeps all.")
    steps: Count | None = Field(default=None, description="Stop after this many steps. Holds for one capture.")
    name: str | None = Field(default=None, description="The capture's name. Holds for one capture.")
    ranks: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] | None = Field(
        default=None, description="The ranks that capture. Null means all."
    )
    mode: Literal["tensors", "stats"] = Field(default="tensors", description="Keep tensors, or only their statistics.")
    grads: bool = Field(default=False, description="Also keep the gradients of the selected tensors.")
    params: bool = Field(default=False, description="Also keep weights, buffers, gradients and optimizer state.")
    fingerprints: bool = Field(
        default=True, description="Keep a small fingerprint of each weight and buffer of the selected modules."
    )
    ops: bool = Field(default=False, description="Also keep each operator's result inside the selected modules.")
    trigger: Trigger | None = Field(
        default=None, description='Save only the last few steps, once a condition such as "nan" holds.'
    )
    request_id: Annotated[str, Field(min_length=1, max_length=256)] | None = Field(
        default=None, description="Keep only this request's rows, and count only the steps that hold it."
    )
    eager: bool = Field(
        default=False, description="Run a compiled model's captured steps eagerly. They round differently."
    )
    max_bytes: Count | None = Field(default=None, description="Stop when a rank has stored this many bytes.")
    max_seconds: Annotated[float, Field(gt=0)] | None = Field(default=None, description="Stop after this long.")

    @field_validator("*", mode="before")
    @classmethod
    def _null_is_the_default(cls, value: Any, info: ValidationInfo) -> Any:
        is_restored = value is None and info.field_name != "enable"
        return cls.model_fields[info.field_name or ""].default if is_restored else value

    @field_validator("filter")
    @classmethod
    def _filter_parses(cls, text: str) -> str:
        return Filter(text).text

    @field_validator("name")
    @classmethod
    def _name_is_a_folder_name(cls, name: str | None) -> str | None:
        return None if name is None else check_name(name, "capture")

    @field_validator("ranks", mode="before")
    @classmethod
    def _ranks_are_any_sequence(cls, value: Any) -> Any:
        return list(value) if isinstance(value, tuple | set | range) else value

    @field_validator("trigger", mode="before")
    @classmethod
    def _trigger_may_be_short(cls, value: Any) -> Any:
        return spelled_out(value)

    @model_validator(mode="after")
    def _go_together(self) -> "Settings":
        if self.eager and self.ranks is not None:
            raise InvalidValueError(
                '"eager" cannot go with "ranks", since all ranks must leave their compiled code together. '
                'Set "ranks" to null, and choose ranks with the filter, as in `rank == 0`.'
            )
        for key, (reason, off) in _NOT_FOR_ONE_REQUEST.items():
            if self.request_id is not None and getattr(self, key):
                raise InvalidValueError(
                    f'"{key}" cannot go with "request_id", since {reason}. '
                    f'Set "request_id" to null, or "{key}" to {off}.'
                )
        return self

    @property
    def runs_for_long(self) -> bool:
        return self.mode == "stats" or self.trigger is not None

    def selects_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks

    def with_default_limits(self) -> "Settings":
        steps, seconds = (None, DEFAULT_WATCH_SECONDS) if self.runs_for_long else (DEFAULT_STEPS, DEFAULT_MAX_SECONDS)
        return self.model_copy(
            update={
                "steps": self.steps or steps,
                "max_bytes": self.max_bytes or DEFAULT_MAX_BYTES,
                "max_seconds": self.max_seconds or seconds,
            }
        )

    def after_capture(self) -> "Settings":
        """These settings without those that hold for one capture only."""
        return self.model_copy(update={"enable": False, "name": None, "steps": None})

"""The capture settings, shared by the controller, the agents and `record`."""

from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from dumpd.errors import InvalidValueError
from dumpd.protocol.filters import Filter
from dumpd.protocol.names import check_name
from dumpd.protocol.validation import UserInput

# Agents apply these to a live capture that sets no limit, so that a lost controller cannot leave it on.
DEFAULT_STEPS = 10_000
DEFAULT_MAX_BYTES = 8 * 2**30
DEFAULT_MAX_SECONDS = 3600.0

Count = Annotated[int, Field(gt=0, lt=2**63)]


class Settings(UserInput):
    enable: bool = Field(default=False, description="Whether a capture is running.")
    filter: str = Field(default="", description="Which tensors to keep, such as `layer_id < 2`. Empty keeps all.")
    steps: Count | None = Field(default=None, description="Stop after this many steps. Holds for one capture.")
    name: str | None = Field(default=None, description="The capture's name. Holds for one capture.")
    ranks: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] | None = Field(
        default=None, description="The ranks that capture. Null means all."
    )
    params: bool = Field(default=False, description="Also keep the weights, in each step.")
    request_id: Annotated[str, Field(min_length=1, max_length=256)] | None = Field(
        default=None, description="Keep only this request's rows, and count only the steps that hold it."
    )
    eager: bool = Field(
        default=False, description="Run a compiled model's captured steps eagerly. They round differently."
    )
    max_bytes: Count | None = Field(default=None, description="Stop when a rank has stored this many bytes.")
    max_seconds: Annotated[float, Field(gt=0)] | None = Field(default=None, description="Stop after this long.")

    @field_validator("filter", mode="before")
    @classmethod
    def _null_filter_is_empty(cls, value: Any) -> Any:
        return "" if value is None else value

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

    @model_validator(mode="after")
    def _go_together(self) -> "Settings":
        if self.eager and self.ranks is not None:
            raise InvalidValueError(
                '"eager" cannot go with "ranks", since all ranks must leave their compiled code together. '
                'Set "ranks" to null, and choose ranks with the filter, as in `rank == 0`.'
            )
        return self

    def selects_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks

    def with_default_limits(self) -> "Settings":
        return self.model_copy(
            update={
                "steps": self.steps or DEFAULT_STEPS,
                "max_bytes": self.max_bytes or DEFAULT_MAX_BYTES,
                "max_seconds": self.max_seconds or DEFAULT_MAX_SECONDS,
            }
        )

    def after_capture(self) -> "Settings":
        """What remains once a capture has ended."""
        return self.model_copy(update={"enable": False, "name": None, "steps": None})

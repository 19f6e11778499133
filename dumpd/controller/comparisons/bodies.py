"""What a request to compare or to scan may say."""

from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from dumpd.comparator.model.option_files import pairs_from_text
from dumpd.comparator.model.options import EFFECTS_NEED_A_REFERENCE, Options, Sensitivity
from dumpd.comparator.model.pair_rules import PairRule
from dumpd.core.errors import InvalidValueError
from dumpd.protocol.validation import UserInput

MAX_WAIT_SECONDS = 86_400


class CompareBody(Options):
    """The captures to compare, and the options of `dumpd compare`."""

    baseline: str | None = Field(default=None, description="The capture to trust: `job/name`, or `job` for its newest.")
    reference: str | None = Field(default=None, description="In place of a baseline: a name from `serve --reference`.")
    sensitivity: Sensitivity = Field(default="auto", description="How a replay measures each module's own noise.")
    noise: str | None = Field(default=None, description="A second clean capture, to calibrate a baseline's verdict.")
    target: str = Field(description="The capture to check, as `job/name`, or `job` for its newest.")
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = Field(
        default=60.0, description="Seconds to wait for the verdict before answering 202."
    )

    @field_validator("pairs", mode="before", json_schema_input_type=list[PairRule] | str)
    @classmethod
    def _pairs_may_be_a_files_text(cls, value: Any) -> Any:
        # Text without a key is a file's name, which `Options` refuses.
        return pairs_from_text(value) if isinstance(value, str) and ":" in value else value

    @model_validator(mode="after")
    def _has_one_thing_to_trust(self) -> "CompareBody":
        if (self.baseline is None) == (self.reference is None):
            raise InvalidValueError("Give either 'baseline', a capture to trust, or 'reference', a model to replay on.")
        if self.noise is not None and self.baseline is None:
            raise InvalidValueError("'noise' goes with a baseline. A replay measures its own, as 'sensitivity' says.")
        if self.sensitivity != "auto" and self.reference is None:
            raise InvalidValueError("'sensitivity' goes with a reference. With a baseline, give 'noise' instead.")
        if self.effects and self.reference is None:
            raise InvalidValueError(EFFECTS_NEED_A_REFERENCE)
        return self


class ScanBody(UserInput):
    """The capture to scan for NaN and Inf."""

    capture: str = Field(description="The capture to scan, as `job/name`, or `job` for its newest.")
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = Field(
        default=60.0, description="Seconds to wait for the verdict before answering 202."
    )

    def as_comparison(self) -> CompareBody:
        """A scan runs, and is kept, as a comparison that has no baseline."""
        return CompareBody.model_construct(target=self.capture, wait=self.wait)

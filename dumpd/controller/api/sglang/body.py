"""The body of /dumper/configure: SGLang's keys, and why some of them are refused."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from dumpd.controller.api.bodies import JobBody
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol.filters import Filter
from dumpd.protocol.names import check_name
from dumpd.protocol.sglang import without_methods

# For each key, the values that ask nothing of dumpd, and what to say to any other.
_NOT_OFFERED: dict[str, tuple[tuple[object, ...], str]] = {
    "enable_output_file": ((True,), 'a capture is always stored. Leave it out, or send "enable": false.'),
    "enable_output_console": (
        (False,),
        "dumpd prints nothing in the model's process. Leave it out, and see each tensor with `dumpd show`.",
    ),
    "source_patcher_config": (
        (None,),
        "patches are code, and never come over HTTP. Start the program with `dumpd run --patches FILE`.",
    ),
    "server_port": (("-1", "reuse"), "the controller serves these routes. Leave it out, or use `dumpd serve --port`."),
    "collective_timeout": ((60,), "dumpd issues no collective. Leave it out, or use `dumpd serve --rank-timeout`."),
    "include_parallel_rank_in_filename": ((False,), "each rank has a folder of its own anyway. Leave it out."),
    "grafter_": (
        (False, None, "", -1, "nccl", "graft", 300),
        "dumpd never changes a model's tensors. Leave it out. `dumpd replay` feeds captured inputs to a reference.",
    ),
}


class DumperBody(JobBody):
    """The settings of SGLang's dumper that dumpd can honour."""

    enable: bool = Field(default=False, description="Whether a capture is running.")
    filter: str | None = Field(default=None, description="Which tensors to keep, by SGLang's names. Null keeps all.")
    exp_name: str | None = Field(default=None, description="The capture's name. Holds for one capture.")
    dir: str | None = Field(default=None, description="Must be under the controller's folder. Moves no capture.")
    enable_value: bool = Field(default=True, description="Keep modules' tensors and dumped values.")
    enable_grad: bool = Field(default=False, description="Keep their gradients.")
    enable_model_value: bool = Field(default=False, description="Keep the weights.")
    enable_model_grad: bool = Field(default=False, description="Keep the weights' gradients.")
    non_intrusive_mode: Literal["off", "core", "all"] = Field(default="all", description="`all` keeps modules' too.")
    cleanup_previous: bool = Field(default=False, description="Replace the earlier capture of this `exp_name`.")

    @model_validator(mode="before")
    @classmethod
    def _asks_only_what_is_offered(cls, values: dict[str, Any]) -> dict[str, Any]:
        rest = {}
        for key, value in values.items():
            if (limit := _NOT_OFFERED.get("grafter_" if key.startswith("grafter_") else key)) is None:
                rest[key] = value
            elif value not in limit[0]:
                raise InvalidValueError(f"{shortened(key)} cannot be {shortened(value)}: {limit[1]}")
        return rest

    @field_validator("filter")
    @classmethod
    def _filter_parses(cls, text: str | None) -> str | None:
        Filter(without_methods(text or ""))
        return text or None

    @field_validator("exp_name")
    @classmethod
    def _name_is_a_folder_name(cls, name: str | None) -> str | None:
        return None if name is None else check_name(name, "capture")

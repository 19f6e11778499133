"""Request bodies. They are read as JSON whatever their Content-Type, so that a bare `curl -d` works."""

import json
from typing import Annotated, Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, model_validator

from dumpd.comparator.model.options import Options, Sensitivity
from dumpd.core.errors import InvalidValueError, TooLargeError
from dumpd.core.wording import shortened
from dumpd.protocol.settings import Count, Settings
from dumpd.protocol.validation import Model, UserInput, validated

MAX_WAIT_SECONDS = 86_400
_MAX_BODY_BYTES = 64 * 2**10
_MAX_DEPTH = 16


class JobBody(UserInput):
    job: str | None = Field(default=None, description="One job. Without it, every job that has live ranks.")


class _SettingsBody(Settings, JobBody):
    def changes(self) -> dict[str, Any]:
        """The settings that were given."""
        return self.model_dump(include=self.model_fields_set & set(Settings.model_fields))


class ConfigureBody(_SettingsBody):
    once: bool = Field(default=False, description="With `enable`: these settings hold for this capture alone.")

    @model_validator(mode="after")
    def _once_starts_a_capture(self) -> "ConfigureBody":
        if self.once and not self.enable:
            raise InvalidValueError('"once" is for the settings of one capture. Add "enable": true, or leave it out.')
        return self


class StepBody(_SettingsBody):
    count: Count | None = Field(default=None, description="How many steps to capture. The default is 1.")

    def changes(self) -> dict[str, Any]:
        given = super().changes()
        if given.get("enable") is False:
            raise InvalidValueError('/step starts a capture, so it cannot take "enable": false. Use /configure.')
        if self.count and self.steps and self.count != self.steps:
            raise InvalidValueError(f'"count" is {self.count} and "steps" is {self.steps}. Give only "count".')
        return {**given, "enable": True, "steps": self.count or self.steps or 1}


class CompareBody(Options):
    baseline: str | None = Field(default=None, description="The capture to trust: `job/name`, or `job` for its newest.")
    reference: str | None = Field(default=None, description="In place of a baseline: a name from `serve --reference`.")
    sensitivity: Sensitivity = Field(default="auto", description="How a replay measures each module's own noise.")
    noise: str | None = Field(default=None, description="A second clean capture, to calibrate a baseline's verdict.")
    target: str = Field(description="The capture to check, as `job/name`, or `job` for its newest.")
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = Field(
        default=60.0, description="Seconds to wait for the verdict before answering 202."
    )

    @model_validator(mode="after")
    def _has_one_thing_to_trust(self) -> "CompareBody":
        if (self.baseline is None) == (self.reference is None):
            raise InvalidValueError("Give either 'baseline', a capture to trust, or 'reference', a model to replay on.")
        if self.noise is not None and self.baseline is None:
            raise InvalidValueError("'noise' goes with a baseline. A replay measures its own, as 'sensitivity' says.")
        if self.sensitivity != "auto" and self.reference is None:
            raise InvalidValueError("'sensitivity' goes with a reference. With a baseline, give 'noise' instead.")
        return self


class ScanBody(UserInput):
    capture: str = Field(description="The capture to scan, as `job/name`, or `job` for its newest.")
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = Field(
        default=60.0, description="Seconds to wait for the verdict before answering 202."
    )

    def as_comparison(self) -> CompareBody:
        """A scan runs, and is kept, as a comparison with nothing to trust."""
        return CompareBody.model_construct(target=self.capture, wait=self.wait)


def declared_length(request: Request) -> int:
    """0 for a body that comes in chunks. The server has checked that it is a number."""
    return int(request.headers.get("content-length", 0))


async def read_body(request: Request, model: type[Model]) -> Model:
    too_large = TooLargeError(f"The body is larger than {_MAX_BODY_BYTES:,} bytes. Send only the settings.")
    if declared_length(request) > _MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > _MAX_BODY_BYTES:
            raise too_large
    if request.query_params:
        key = shortened(next(iter(request.query_params)))
        raise InvalidValueError(f"{request.url.path} takes no query parameters. Put {key} in the JSON body.")
    # Regexes are compiled here, which can take a while. Not in asyncio's own threads, which a hung disk can use up.
    body = await run_in_threadpool(validated, model, _parse(raw))
    request.state.body = body.model_dump(mode="json", exclude_unset=True)  # For the audit log.
    return body


def _parse(raw: bytearray) -> dict[str, Any]:
    try:
        values = json.loads(raw) if raw.strip() else {}
        _check_depth(values, _MAX_DEPTH)
        json.dumps(values, ensure_ascii=False).encode()  # A lone surrogate could be neither stored nor sent on.
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deep" if isinstance(error, RecursionError) else error
        raise InvalidValueError(
            f"""The body is not valid JSON: {reason}. Send one like '{{"enable": true}}'."""
        ) from None
    if not isinstance(values, dict):
        raise InvalidValueError(f"""The body is {shortened(values)}. Send a JSON object, like '{{"enable": true}}'.""")
    return values


def _check_depth(value: Any, allowed: int) -> None:
    if not allowed:
        raise RecursionError
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(inner, allowed - 1)


def documented(model: type[UserInput], example: dict[str, Any]) -> dict[str, Any]:
    """The body for OpenAPI, which FastAPI cannot see since it does not parse it."""
    return {"requestBody": {"content": {"application/json": {"schema": model.model_json_schema(), "example": example}}}}

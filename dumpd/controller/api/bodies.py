"""Reads and validates request bodies, as JSON whatever their Content-Type, so that a bare `curl -d` works.

FastAPI's own parsing is not used, because it sets no limit on a body's size and validates on the event loop.
"""

from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, model_validator
from pydantic_core import from_json

from dumpd.core.errors import InvalidValueError, TooLargeError
from dumpd.core.wording import shortened
from dumpd.protocol.settings import Count, Settings
from dumpd.protocol.validation import Model, UserInput, validated

_MAX_BODY_BYTES = 64 * 2**10


class JobBody(UserInput):
    """A command's body that may name one job."""

    job: str | None = Field(default=None, description="One job. Without it, every job that has live ranks.")


class _SettingsBody(Settings, JobBody):
    if_running: str | None = Field(
        default=None, description='Refuse the command unless the job is running this capture, or none for "".'
    )

    def changes(self) -> dict[str, Any]:
        """The settings that were given."""
        return self.model_dump(include=self.model_fields_set & set(Settings.model_fields))


class ConfigureBody(_SettingsBody):
    """The capture settings to change. A key that is left out keeps its value."""

    once: bool = Field(default=False, description="With `enable`: these settings hold for this capture alone.")

    @model_validator(mode="after")
    def _once_starts_a_capture(self) -> "ConfigureBody":
        if self.once and not self.enable:
            raise InvalidValueError('"once" is for the settings of one capture. Add "enable": true, or leave it out.')
        return self


class StepBody(_SettingsBody):
    """How many steps to capture, and the settings for that capture alone."""

    count: Count | None = Field(default=None, description="How many steps to capture. The default is 1.")

    def changes(self) -> dict[str, Any]:
        given = super().changes()
        if given.get("enable") is False:
            raise InvalidValueError('/step starts a capture, so it cannot take "enable": false. Use /configure.')
        if self.count and self.steps and self.count != self.steps:
            raise InvalidValueError(f'"count" is {self.count} and "steps" is {self.steps}. Give only "count".')
        return {**given, "enable": True, "steps": self.count or self.steps or 1}


def declared_length(request: Request) -> int:
    """The Content-Length, which uvicorn has checked to be a number. It is 0 for a chunked body."""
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
    # Validating compiles regexes, which can take long enough to delay heartbeats. It runs on FastAPI's threads,
    # because a hung disk can use up asyncio's.
    body = await run_in_threadpool(validated, model, _parse(raw))
    request.state.body = body.model_dump(mode="json", exclude_unset=True)  # For the audit log.
    return body


def _parse(raw: bytearray) -> dict[str, Any]:
    try:
        # Unlike the standard library's parser, this one refuses deep nesting and lone surrogates.
        values = from_json(raw.decode("utf-8-sig"), cache_strings=False) if raw.strip() else {}
    except ValueError as error:
        raise InvalidValueError(
            f"""The body is not valid JSON: {error}. Send one like '{{"enable": true}}'."""
        ) from None
    if not isinstance(values, dict):
        raise InvalidValueError(f"""The body is {shortened(values)}. Send a JSON object, like '{{"enable": true}}'.""")
    return values


def documented(model: type[UserInput], example: dict[str, Any]) -> dict[str, Any]:
    """The body for OpenAPI, which FastAPI cannot see since it does not parse it."""
    schema = model.model_json_schema(ref_template="{model}")
    body = {"schema": _inlined(schema, schema.pop("$defs", {})), "example": example}
    return {"requestBody": {"content": {"application/json": body}}}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Replaces references with what they name, since OpenAPI would look for that at the root of the whole spec."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    whole = definitions.get(schema.get("$ref", ""), {}) | schema
    return {key: _inlined(value, definitions) for key, value in whole.items() if key != "$ref"}

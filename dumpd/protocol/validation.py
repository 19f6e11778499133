"""Turns users' JSON into frozen models, with errors that name the key, the value and the remedy."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened, suggestion


class UserInput(BaseModel):
    """The base of all that users send. It is strict, so `"steps": true` is refused and not guessed at."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


Model = TypeVar("Model", bound=UserInput)


def validated(model: type[Model], values: Mapping[str, Any], *, from_text: bool = False) -> Model:
    """With `from_text`, numbers and switches may be spelled out, as a YAML file's are."""
    try:
        return model.model_validate(dict(values), strict=False if from_text else None)
    except ValidationError as error:
        raise InvalidValueError(" ".join(_explain(model, fault) for fault in error.errors()[:3])) from None


def _explain(model: type[BaseModel], fault: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    for part in fault["loc"][:-1]:
        field = model.model_fields.get(part)
        model = next(_models_in(field.annotation), model) if field else model
    own, known = str(fault["loc"][-1]) if fault["loc"] else "", sorted(model.model_fields)
    if fault["type"] == "extra_forbidden":
        return f"Unknown key {shortened(key)}.{suggestion(own, known)} The keys are: {', '.join(known)}."
    if fault["type"] == "missing":
        return f"{key!r} is required: {model.model_fields[own].description}"
    if isinstance(cause := fault.get("ctx", {}).get("error"), InvalidValueError):
        return str(cause)
    if fault["type"] == "model_type":
        return f"{key!r} cannot be {shortened(fault['input'])}: give keys and values."
    return f"{key!r} cannot be {shortened(fault['input'])}: {fault['msg'][0].lower()}{fault['msg'][1:]}."


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)

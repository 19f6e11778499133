"""Serves /docs: the OpenAPI spec as one page, which has no script and loads nothing from another host."""

import functools
import json
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from dumpd.controller.api.routes.page import POLICY

Schema = dict[str, Any]


def docs_routes(spec: Callable[[], Schema]) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @functools.cache
    def rendered() -> str:
        source = (resources.files("dumpd.controller.api.routes") / "docs.html").read_text("utf-8")
        template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
        return template.render(spec=spec(), models=_models(spec()), as_json=json.dumps)

    @router.get("/docs")
    def docs() -> HTMLResponse:
        return HTMLResponse(rendered(), headers=POLICY)

    return router


def _models(spec: Schema) -> dict[str, Schema]:
    """Every named schema. A body brings its own, since FastAPI does not parse it."""
    models = dict(spec["components"]["schemas"])
    for operation in (operation for methods in spec["paths"].values() for operation in methods.values()):
        for content in operation.get("requestBody", {}).get("content", {}).values():
            models |= content["schema"].get("$defs", {})
    return dict(sorted(models.items()))

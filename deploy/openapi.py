"""The OpenAPI description, made from the same models that check each call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from watchnext import __version__
from watchnext.deploy.bodies import Problem
from watchnext.deploy.guard import KEY_VARIABLES, Role


@dataclass(frozen=True)
class Call:
    method: str
    role: Role | None
    summary: str
    body: type[BaseModel] | None
    reply: type[BaseModel] | None


def specification(calls: Mapping[str, Call]) -> dict[str, Any]:
    models = {m: None for call in calls.values() for m in (call.body, call.reply, Problem) if m}
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def content(model: type[BaseModel] | None) -> dict[str, Any]:
        schema = references[model, "validation"] if model else None
        return {"content": {"application/json": {"schema": schema}}} if model else {}

    def operation(path: str, call: Call) -> dict[str, Any]:
        return {
            "operationId": path[1:].replace("/", "_"),
            "summary": call.summary,
            "security": [{call.role: []}] if call.role else [],
            **({"requestBody": {"required": True, **content(call.body)}} if call.body else {}),
            "responses": {
                "200": {"description": "Done.", **content(call.reply)},
                "4XX": {"description": "Refused. The error says why.", **content(Problem)},
                "503": {"description": "Not done. It is safe to retry.", **content(Problem)},
            },
        }

    keys = {
        role: {"type": "http", "scheme": "bearer", "description": f"The key in {name}."}
        for role, name in KEY_VARIABLES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "watchnext", "version": __version__},
        "paths": {
            path: {c.method.lower(): operation(path, c)} for path, c in calls.items() if c.summary
        },
        "components": {"schemas": schemas["$defs"], "securitySchemes": keys},
    }

"""The HTTP calls: who may make each, what it takes, and what it gives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from watchnext.components.experiments import release
from watchnext.components.experiments.status import status
from watchnext.components.recommender import asks
from watchnext.components.recommender.answers import UnknownItemError
from watchnext.core.errors import DataError, PluginError, StoreError, WatchnextError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.deploy import metrics
from watchnext.deploy.bodies import Accepted, Reply, Upload, as_row, upload_model
from watchnext.deploy.console.app import Console, in_console
from watchnext.deploy.guard import Guard, Role
from watchnext.deploy.openapi import Call, specification
from watchnext.deploy.worker import Worker

MAX_BODY_BYTES: Final = 4 * 2**20
JSON: Final = "application/json"
_STATUS: Final = ((UnknownItemError, 404), (DataError, 422), (StoreError, 503), (PluginError, 500))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route(Call):
    handle: Callable[[Worker, Any], Awaitable[Any]]
    """Takes the parsed body, and gives a response or what goes into one as JSON."""


def routes(settings: Settings) -> dict[str, Route]:
    def listing(call: str, summary: str, ask: type[asks.Ask]) -> Route:
        return Route("POST", "app", summary, ask, Reply, lambda w, body: w.reply(call, body))

    def change(summary: str, action: Callable[[Workspace], Any]) -> Route:
        return Route("POST", "admin", summary, Upload, None, partial(_administer, action))

    events, items = (upload_model(settings, table) for table in ("events", "items"))
    table = {
        "/recommend": listing("recommend", "A user's next videos.", asks.RecommendAsk),
        "/rank": listing("rank", "Your own videos, best first for a user.", asks.RankAsk),
        "/similar": listing("similar", "Videos like a given one.", asks.SimilarAsk),
        "/events": Route(
            "POST", "app", "Impressions, feedback and searches.", events, Accepted, _events
        ),
        "/items": Route("POST", "app", "New and changed videos.", items, Accepted, _items),
        "/readyz": Route("GET", None, "200 once lists can be served.", None, None, _ready),
        "/metrics": Route("GET", "view", "Prometheus metrics.", None, None, _metrics),
        "/status": Route(
            "GET", "view", "What `status --json` prints.", None, None, partial(_administer, None)
        ),
        "/admin/promote": change("Makes the challenger champion.", release.promote),
        "/admin/rollback": change(
            "Ends the experiment, or restores the last champion.", release.rollback
        ),
        "/admin/resume": change("Lets automatic releases go on after a rollback.", release.resume),
    }
    described = orjson.dumps(specification(table))
    return table | {
        # BentoML's own page loads a tracking script from another site.
        "/": _fixed(Path(__file__).with_name("openapi.html").read_bytes(), "text/html"),
        "/openapi.json": _fixed(described, JSON),
        "/docs.json": _fixed(described, JSON),
    }


def _fixed(content: bytes, media_type: str) -> Route:
    async def handle(worker: Worker, body: None) -> Response:
        return Response(content, media_type=media_type)

    return Route("GET", None, "", None, None, handle)


class Front:
    """Guards every request, answers watchnext's calls, and passes the others on to BentoML.

    It stands before BentoML's middleware, which would add about a millisecond to each call.
    """

    def __init__(self, rest: ASGIApp, guard: Guard, worker: Worker) -> None:
        self.rest, self.guard, self.worker = rest, guard, worker
        self.routes, self.console = routes(worker.home.settings), Console(guard, worker.fleet).app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.rest(scope, receive, send)
        route = self.routes.get(scope["path"])
        response: ASGIApp = self.console if in_console(scope["path"]) else self.rest
        try:
            role: Role | None = route.role if route else None
            self.guard.check(scope, role)
            if route:
                found = await route.handle(self.worker, await _body(route, Request(scope, receive)))
                response = found if isinstance(found, Response) else _json(found)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = _refusal(error)
        if route and isinstance(response, Response):
            metrics.REQUESTS.labels(scope["path"], response.status_code).inc()
        return await response(scope, receive, send)


async def _body(route: Route, request: Request) -> BaseModel | None:
    if request.method.replace("HEAD", "GET") != route.method:
        raise HTTPException(405, f"Use {route.method}.", {"Allow": route.method})
    if route.body is None:
        return None
    # No page can send this type to another site without that site's consent.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON:
        raise HTTPException(415, f"Content-Type: send {JSON}.")
    content, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                break
    if max(declared, len(content)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"body: send at most {MAX_BODY_BYTES:,} bytes, in several calls.")
    return route.body.model_validate_json(content or b"{}")


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ValidationError):
        return _json({"error": asks.problems(error)}, 422)
    if isinstance(error, WatchnextError):
        code = next((code for kind, code in _STATUS if isinstance(error, kind)), 409)
        if code == 500:
            log.error("%s", error)
        return _json({"error": str(error)}, code)
    log.error("A call failed.", exc_info=error)
    return _json({"error": "The call failed. The service's log has the cause."}, 500)


def _json(content: Any, code: int = 200, headers: Any = None) -> Response:
    return Response(orjson.dumps(content), code, headers, JSON)


async def _events(worker: Worker, body: Any) -> dict[str, Any]:
    await worker.add_events([as_row(event) for event in body.events])
    metrics.ROWS.labels("events").inc(len(body.events))
    return {"accepted": len(body.events)}


async def _items(worker: Worker, body: Any) -> dict[str, Any]:
    await worker.add_items([as_row(item) for item in body.items])
    metrics.ROWS.labels("items").inc(len(body.items))
    ignored = sorted({name for item in body.items for name in item.model_extra})
    return {"accepted": len(body.items)} | ({"ignored": ignored} if ignored else {})


async def _ready(worker: Worker, body: None) -> dict[str, Any]:
    """A worker takes no connection until its models are warm, so to answer is to be ready."""
    lineup = worker.fleet.lineup
    return {"ready": True, "serving": lineup.default.version, "loaded": sorted(lineup.models)}


async def _metrics(worker: Worker, body: None) -> Response:
    return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


async def _administer(
    action: Callable[[Workspace], Any] | None, worker: Worker, body: Any
) -> dict[str, Any]:
    if (workspace := worker.home.workspace) is None:
        raise WatchnextError("This service runs without a workspace.")
    if action:
        await asyncio.to_thread(action, workspace)
    return await asyncio.to_thread(status, workspace)

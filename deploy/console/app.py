"""The console's addresses, and the way from a request to a page."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, Final
from urllib.parse import parse_qsl

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from watchnext.components.experiments import release
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.status import last_analysis
from watchnext.components.recommender.asks import problems
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.deploy.console import access
from watchnext.deploy.console.links import ROOT, links
from watchnext.deploy.console.model import model_page
from watchnext.deploy.console.now import now_page
from watchnext.deploy.console.rendering import render, static
from watchnext.deploy.console.rollout import results_of, rollout_page
from watchnext.deploy.console.user import recent_users, user_page
from watchnext.deploy.fleet import Fleet
from watchnext.deploy.guard import Guard

MAX_FORM_BYTES: Final = 16_384
ACTIONS: Final[dict[str, Callable[..., Any]]] = {
    "promote": release.promote,
    "rollback": release.rollback,
    "resume": release.resume,
}
Page = Callable[[Request], dict[str, Any]]
Endpoint = Callable[[Request], Awaitable[Response]]


def in_console(path: str) -> bool:
    return path == ROOT or path.startswith(f"{ROOT}/")


class Console:
    def __init__(self, guard: Guard, fleet: Fleet) -> None:
        self.guard, self.fleet, self.links = guard, fleet, links(os.environ)
        # Pages are made one at a time and off the event loop, where `/recommend` is answered.
        # A confirmation does not queue behind them.
        pages = partial(self._viewed, ThreadPoolExecutor(1, "console"))
        routes = [
            Route(ROOT, pages("now", self._now)),
            Route(f"{ROOT}/rollout", pages("rollout", self._rollout)),
            Route(f"{ROOT}/model", pages("model", self._model)),
            Route(f"{ROOT}/user", pages("user", self._user)),
            Route(f"{ROOT}/change/{{action}}", self._viewed(None, "confirm", self._confirm)),
            Route(f"{ROOT}/change/{{action}}", self._act, methods=["POST"]),
            Route(f"{ROOT}/sign-in", self._sign_in, methods=["POST"]),
            Route(f"{ROOT}/sign-out", self._sign_out, methods=["POST"]),
            Route(f"{ROOT}/console.css", static("console.css", "text/css")),
            Route(f"{ROOT}/icon.svg", static("icon.svg", "image/svg+xml")),
        ]
        faults = (HTTPException, WatchnextError, ValidationError, Exception)
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, self._refusal))

    @property
    def workspace(self) -> Workspace:
        if (workspace := self.fleet.home.workspace) is None:
            raise WatchnextError("This service runs without a workspace, so it has no console.")
        return workspace

    def _viewed(self, threads: Executor | None, template: str, page: Page) -> Endpoint:
        def make(request: Request) -> Response:
            return self._render(template, name=self.workspace.root.name, **page(request))

        async def endpoint(request: Request) -> Response:
            try:
                access.check_viewer(self.guard, request)
            except HTTPException as refused:
                back = f"{request.url.path}?{request.url.query}".removesuffix("?")
                return self._render("sign_in", refused.status_code, back=back)
            return await asyncio.get_running_loop().run_in_executor(threads, make, request)

        return endpoint

    def _now(self, request: Request) -> dict[str, Any]:
        return {"page": now_page(self.workspace, set(self.fleet.lineup.models))}

    def _rollout(self, request: Request) -> dict[str, Any]:
        return {"page": rollout_page(self.workspace, request.query_params.get("id") or None)}

    def _model(self, request: Request) -> dict[str, Any]:
        return {"page": model_page(self.workspace, request.query_params.get("version"))}

    def _user(self, request: Request) -> dict[str, Any]:
        user_id, item_id = (request.query_params.get(name, "") for name in ("id", "video"))
        asked = {"user_id": user_id, "item_id": item_id}
        if not user_id:
            return asked | {"page": None, "recent": recent_users(self.workspace)}
        return asked | {"page": user_page(self.fleet.lineup, user_id, item_id)}

    def _confirm(self, request: Request) -> dict[str, Any]:
        """The link carries what its page showed, and the form passes that on."""
        action, now = _action(request), DeploymentRecord(self.workspace).read()
        release.Order(seen=request.query_params.get("seen")).check(now)
        if not {"promote": now.challenger, "rollback": now.way_back, "resume": now.paused}[action]:
            raise WatchnextError("As things stand, that would change nothing.")
        results = results_of(last_analysis(self.workspace, now), self.workspace.settings.rollout)
        return {"action": action, "now": now, "results": results}

    async def _act(self, request: Request) -> Response:
        action, form = _action(request), await _form(request)
        access.check_actor(self.guard, form.get("key", ""))
        actor = f"console ({request.client.host})" if request.client else "console"
        order = release.Order(actor, form.get("seen", ""))
        await asyncio.to_thread(partial(ACTIONS[action], self.workspace, order=order))
        return RedirectResponse(f"{ROOT}/rollout", 303)

    async def _sign_in(self, request: Request) -> Response:
        form = await _form(request)
        back = form.get("back", "")
        back = back if in_console(back.partition("?")[0]) else ROOT
        try:
            session = access.session(self.guard, form.get("key", ""))
        except HTTPException as refused:
            return self._render("sign_in", 401, back=back, problem=refused.detail)
        response = RedirectResponse(back, 303)
        # Behind a proxy that ends TLS, only the browser knows its scheme.
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            access.COOKIE, session, access.SESSION_SECONDS, path=ROOT, secure=secure, httponly=True
        )
        return response

    async def _sign_out(self, request: Request) -> Response:
        access.check_own_form(request)
        response = RedirectResponse(ROOT, 303)
        response.delete_cookie(access.COOKIE, ROOT)
        return response

    async def _refusal(self, request: Request, error: Exception) -> Response:
        code, problem = 500, "This page failed. The service's log has the cause."
        if isinstance(error, HTTPException):
            code, problem = error.status_code, error.detail
        elif isinstance(error, ValidationError):
            code, problem = 422, problems(error)
        elif isinstance(error, WatchnextError):
            code, problem = 409, str(error)
        return self._render("problem", code, problem=problem)

    def _render(self, template: str, code: int = 200, **values: Any) -> Response:
        keyed = bool(self.guard.keys)
        return render(template, code, keyed=keyed, links=self.links, **values)


def _action(request: Request) -> str:
    if (action := str(request.path_params["action"])) not in ACTIONS:
        raise HTTPException(404)
    return action


async def _form(request: Request) -> dict[str, str]:
    access.check_own_form(request)
    content = b""
    async for chunk in request.stream():
        if len(content := content + chunk) > MAX_FORM_BYTES:
            raise HTTPException(413, f"Send a form of at most {MAX_FORM_BYTES:,} bytes.")
    return dict(parse_qsl(content.decode("latin-1")))

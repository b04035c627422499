"""The console without the service's calls, as `watchnext ui` runs it."""

import os

from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from watchnext.deploy.console.app import Console, in_console
from watchnext.deploy.console.links import ROOT
from watchnext.deploy.guard import Guard
from watchnext.deploy.home import Home
from watchnext.deploy.worker import Worker


def application() -> ASGIApp:
    guard = Guard(os.environ)
    # A worker keeps its models up with the record and the inbox.
    console = Console(guard, Worker(Home.find()).fleet)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = console.app if in_console(scope["path"]) else RedirectResponse(ROOT)
        try:
            guard.check(scope, None)
        except HTTPException as refused:
            answer = PlainTextResponse(refused.detail, refused.status_code)
        await answer(scope, receive, send)

    return guarded

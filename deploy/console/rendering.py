"""Templates to responses. Every value is escaped, and no page may run a script or call out."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from watchnext.components.experiments.release import describe
from watchnext.deploy.console.charts import colour
from watchnext.deploy.console.links import ROOT

TEMPLATES: Final = Path(__file__).with_name("templates")
HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # Addresses hold user ids. `no-referrer` would also blank the Origin of the console's own forms.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_UNITS: Final = {"year": 365 * 86_400, "day": 86_400, "hour": 3_600, "minute": 60}


def render(template: str, code: int, **values: Any) -> Response:
    text = _JINJA.get_template(f"{template}.html").render(tab=template, **values)
    return HTMLResponse(
        text, code, HEADERS | ({"WWW-Authenticate": "Bearer"} if code == 401 else {})
    )


def static(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (TEMPLATES / name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, 200, HEADERS | {"Cache-Control": "max-age=600"}, media_type)

    return endpoint


def _url(path: str = "", **query: str) -> str:
    return f"{ROOT}/{path}".rstrip("/") + (f"?{urlencode(query)}" if query else "")


def _ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in _UNITS.items():
        if (count := int(seconds // length)) >= (1 if unit == "minute" else 2):
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


_JINJA: Final = Environment(
    loader=FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals.update(url=_url, colour=colour)
_JINJA.filters.update(
    ago=_ago,
    number=_number,
    describe=describe,
    percent=lambda share: f"{_number(100 * share)}%",
    minute=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
    thousands="{:,}".format,
)

"""Who may look, and who may act.

A browser's cookie only ever lets it look. Each action takes the admin key again, so neither a
stolen cookie nor another site's form can change what serves.
"""

import hmac
import time
from typing import Final
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from watchnext.deploy.guard import KEY_VARIABLES, Guard, Role

COOKIE: Final = "watchnext-console"
SESSION_SECONDS: Final = 12 * 3600
_VIEWERS: Final[tuple[Role, ...]] = ("view", "admin")


def session(guard: Guard, key: str) -> str:
    """A cookie that every worker can check, and that dies with the key that signed it."""
    if (role := guard.role_of(key.encode())) not in _VIEWERS:
        raise HTTPException(401, "That key does not open the console.")
    return _signed(guard.keys[role], str(int(time.time()) + SESSION_SECONDS))


def check_viewer(guard: Guard, request: Request) -> None:
    cookie = request.cookies.get(COOKIE, "")
    until = cookie.partition(".")[0]
    for key in filter(None, map(guard.keys.get, _VIEWERS)):
        genuine = hmac.compare_digest(_signed(key, until).encode(), cookie.encode())
        if genuine and int(until) > time.time():
            return
    guard.check(request.scope, "view")


def check_actor(guard: Guard, key: str) -> None:
    if guard.keys and guard.role_of(key.encode()) != "admin":
        raise HTTPException(403, f"Nothing was done: give the key in {KEY_VARIABLES['admin']}.")


def check_own_form(request: Request) -> None:
    """Browsers say where a form came from, and a page cannot make them say otherwise."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:  # That header is sent only over HTTPS and to localhost.
        ours = urlsplit(headers.get("origin", "")).netloc == headers.get("host")
    if not ours:
        raise HTTPException(403, "Nothing was done: the form did not come from this console.")


def _signed(key: bytes, until: str) -> str:
    return f"{until}.{hmac.new(key, f'{COOKIE} {until}'.encode(), 'sha256').hexdigest()}"

"""Who may call what: keys from the environment, and with none, this machine's programs alone."""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Final, Literal
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from watchnext.core.errors import SettingsError

Role = Literal["app", "view", "admin"]
KEY_VARIABLES: Final[dict[Role, str]] = {
    "app": "WATCHNEXT_API_KEY",
    "view": "WATCHNEXT_VIEW_KEY",
    "admin": "WATCHNEXT_ADMIN_KEY",
}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        address = ip_address(host or "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"


class Guard:
    """Once any key is set, every role needs one, and a role whose key is unset is shut."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        given = {role: environment.get(name, "").strip() for role, name in KEY_VARIABLES.items()}
        self.keys = {role: key.encode() for role, key in given.items() if key}
        if len(set(self.keys.values())) < len(self.keys):
            raise SettingsError(f"Give {', '.join(KEY_VARIABLES.values())} different values.")

    def check_host(self, host: str) -> None:
        if not is_loopback(host) and "app" not in self.keys:
            raise SettingsError(
                f"--host {host} lets other machines in. Set {KEY_VARIABLES['app']} to a long "
                f"random key first, and {KEY_VARIABLES['view']} and {KEY_VARIABLES['admin']} "
                "if you use those calls."
            )

    def role_of(self, key: bytes) -> Role | None:
        given = key.strip()
        return next(
            (r for r, known in self.keys.items() if hmac.compare_digest(known, given)), None
        )

    def check(self, scope: Scope, role: Role | None) -> None:
        """Raises unless the caller may act in this role. None is open to whoever may connect."""
        headers = Headers(scope=scope)
        if not self.keys:
            return _check_local(scope, headers)
        if role is None:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        held = self.role_of(given.encode("latin-1"))
        if held == role or (role, held) == ("view", "admin"):
            return None
        needed = (
            f"This call needs the key in {KEY_VARIABLES[role]}, as `Authorization: Bearer KEY`."
        )
        raise HTTPException(403 if held else 401, needed, {"WWW-Authenticate": "Bearer"})


def _check_local(scope: Scope, headers: Headers) -> None:
    # `bentoml serve --host` can bind anywhere, so each connection is judged by its two ends.
    if not all(is_loopback((scope.get(end) or [None])[0]) for end in ("client", "server")):
        raise HTTPException(403, f"Set {KEY_VARIABLES['app']} to serve other machines.")
    # A web page can point its own name at this machine, and then only Host gives it away.
    host, name = headers.get("host", "localhost"), None
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname
    if not is_loopback(name):
        raise HTTPException(403, "With no keys set, call this service as localhost or 127.0.0.1.")
    if headers.get("origin") not in (None, f"{scope['scheme']}://{host}"):
        raise HTTPException(403, "Web pages cannot call this service. Call it from your backend.")

"""Addresses of servers. Their secrets come from the environment, and stay out of messages."""

import os
import re
from importlib.util import find_spec
from typing import Final
from urllib.parse import quote, unquote, urlsplit

from watchnext.core.errors import SettingsError

EXTRAS: Final = {
    "postgres": {"psycopg": "psycopg"},
    "ray": {"ray": "ray", "prefect_ray": "prefect-ray"},
    "redis": {"redis": "redis"},
    "s3": {"boto3": "boto3", "s3fs": "s3fs", "upath": "universal-pathlib"},
}
"""The modules of each extra, and the packages that bring them."""
VARIABLE: Final = re.compile(r"\$\{(\w+)\}")


def require_extra(extra: str, origin: str) -> None:
    if missing := [package for module, package in EXTRAS[extra].items() if not find_spec(module)]:
        raise SettingsError(
            f"{origin} needs {' and '.join(missing)}. In watchnext's folder, run: "
            f"pip install '.[{extra}]'"
        )


def filled(text: str, origin: object) -> str:
    """With each ${NAME} read from the environment, and escaped where it is a user or password."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise SettingsError(f"{origin} uses {match[0]}. Set that variable in the environment.")
        is_login = "://" in text[: match.start()] and "@" in text[match.end() :]
        return quote(os.environ[match[1]], safe="") if is_login else os.environ[match[1]]

    return VARIABLE.sub(value, text)


def server_url(written: str, origin: str, schemes: tuple[str, ...]) -> str:
    """The whole address. One that a driver might misread, and so print, is refused unprinted."""
    url = filled(written, origin)
    scheme, _, rest = url.partition("://")
    if scheme not in schemes:
        raise SettingsError(f"{origin} must start with {schemes[0]}://.")
    if not re.fullmatch(r"(([^@/?#\s%]|%[0-9A-Fa-f]{2})*@)?[^@\s]*", rest):
        raise SettingsError(
            f"{origin} is not a URL. Percent-encode any @ / ? # % or space in its password."
        )
    return url


def has_password(written: str) -> bool:
    return bool(re.search(r"://[^/@]*:[^$].*@|[?&]password=[^$]", written))


def without_credentials(text: str) -> str:
    """Drops the user, password and query from each address, and any `password=` value."""
    text = re.sub(r"(://)(?:\S*@)?([^\s?]*)(?:\?\S*)?", r"\1\2", text)
    return re.sub(r"(?i)(password|secret|token)=\S+", r"\1=***", text)


def cause_of(error: BaseException, url: str = "") -> str:
    """The first line of a driver's message, fit to be shown."""
    text = without_credentials(str(error).strip().partition("\n")[0] or type(error).__name__)
    if "@" in url and (password := urlsplit(url).password):
        text = re.sub(rf"(?<!\w){re.escape(unquote(password))}(?!\w)", "***", text)
    return " ".join(text.split()).rstrip(".")

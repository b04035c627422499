"""Tells a team's chat or pager what happened. The address is a secret, so it is not a setting."""

import html
import logging
import os
from datetime import UTC, datetime

import httpx

from watchnext.core.workspace import Workspace

URL_VARIABLE = "WATCHNEXT_WEBHOOK_URL"
TIMEOUT_SECONDS = 5

log = logging.getLogger(__name__)


def notify(workspace: Workspace, event: str, message: str) -> bool:
    """Sends a failure, rejection, promotion or rollback, and says if it arrived. Never raises."""
    if not (url := os.environ.get(URL_VARIABLE)):
        return False
    name = workspace.root.name
    body = {
        "event": event,
        "message": message,
        "workspace": name,
        "at": datetime.now(UTC).isoformat(),
        # Chat tools show `text`, and would act on a <!channel> quoted from someone's data.
        "text": html.escape(f"watchnext {event} in {name}: {message}", quote=False),
    }
    try:
        reply = httpx.post(url, json=body, timeout=TIMEOUT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The error's own text can hold the address.
        log.warning("The webhook in %s failed: %s.", URL_VARIABLE, type(error).__name__)
        return False
    if not reply.is_success:
        log.warning("The webhook in %s answered %s.", URL_VARIABLE, reply.status_code)
    return reply.is_success

"""Column names of the events, items and users tables."""

from typing import Final

USER: Final = "user_id"
ITEM: Final = "item_id"
TIME: Final = "timestamp"

EVENT: Final = "event_id"
REQUEST: Final = "request_id"
POSITION: Final = "position"
DEVICE: Final = "device"
SURFACE: Final = "surface"
REGION: Final = "region"
CONTEXT_ITEM: Final = "context_item_id"
QUERY: Final = "query"
CONTEXT: Final = (DEVICE, SURFACE, REGION)

CLICK: Final = "click"
WATCH_SECONDS: Final = "watch_seconds"
LIKE: Final = "like"
SHARE: Final = "share"
DISMISS: Final = "dismiss"
RATING: Final = "rating"
FEEDBACK: Final = (CLICK, WATCH_SECONDS, LIKE, SHARE, DISMISS, RATING)

CHANNEL: Final = "channel_id"
PUBLISHED: Final = "published_at"
DURATION: Final = "duration_seconds"
TITLE: Final = "title"
TAGS: Final = "tags"
EMBEDDING: Final = "embedding"
AVAILABLE: Final = "available"

VALID_FROM: Final = "valid_from"
RANK: Final = "rank"
SCORE: Final = "score"
# The lake's names for a workspace's own context columns end so, which tells their type.
CATEGORY: Final = "__category"
NUMBER: Final = "__number"


def is_context(column: str) -> bool:
    return column.endswith((CATEGORY, NUMBER))


def happened_at(feedback: str) -> str:
    """The column that says when a feedback value arrived."""
    return f"{feedback}__at"

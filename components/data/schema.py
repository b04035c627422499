"""The three tables: what kind of value each column holds, and how its name is spelled."""

import re
import unicodedata
from typing import Final, Literal

import polars as pl

from watchnext.core import columns as c

Table = Literal["events", "items", "users"]
Kind = Literal[
    "id",
    "category",
    "text",
    "time",
    "position",
    "flag",
    "seconds",
    "number",
    "feedback",
    "tags",
    "vector",
]
"""`feedback` is a flag or a number: a mapped column that is no objective."""

TABLES: Final[tuple[Table, ...]] = ("events", "items", "users")
TIME_TYPE: Final = pl.Datetime("us", "UTC")

EVENT_TYPE: Final = "event_type"
EVENT_VALUE: Final = "event_value"
SESSION: Final = "session_id"
READ_ONLY: Final = (EVENT_TYPE, EVENT_VALUE, SESSION)
"""These shape a row as it is read, and are not stored."""
FOLLOWS: Final = "follows_impression"
"""Marks an action that belongs to the latest impression of its user and item."""

KEY: Final[dict[Table, str]] = {"events": c.USER, "items": c.ITEM, "users": c.USER}
REQUIRED: Final[dict[Table, tuple[str, ...]]] = {
    "events": (c.USER, c.ITEM, c.TIME),
    "items": (c.ITEM,),
    "users": (c.USER,),
}
KINDS: Final[dict[Table, dict[str, Kind]]] = {
    "events": {
        c.USER: "id",
        c.ITEM: "id",
        c.TIME: "time",
        c.EVENT: "id",
        c.REQUEST: "id",
        c.POSITION: "position",
        c.DEVICE: "category",
        c.SURFACE: "category",
        c.REGION: "category",
        c.CONTEXT_ITEM: "id",
        c.QUERY: "text",
        c.CLICK: "flag",
        c.WATCH_SECONDS: "seconds",
        c.LIKE: "flag",
        c.SHARE: "flag",
        c.DISMISS: "flag",
        c.RATING: "number",
        EVENT_TYPE: "category",
        EVENT_VALUE: "number",
        SESSION: "id",
    },
    "items": {
        c.ITEM: "id",
        c.VALID_FROM: "time",
        c.CHANNEL: "id",
        c.PUBLISHED: "time",
        c.DURATION: "seconds",
        c.TITLE: "text",
        c.TAGS: "tags",
        c.EMBEDDING: "vector",
        c.AVAILABLE: "flag",
    },
    "users": {c.USER: "id", c.VALID_FROM: "time"},
}
DESCRIPTIVE: Final = tuple(name for name in KINDS["events"] if name not in c.FEEDBACK) + (FOLLOWS,)
"""Every column of the events table that is not feedback."""


def feedback_in(columns: list[str]) -> list[str]:
    """The feedback columns among those of an events frame, the standard ones first."""
    own = [n for n in columns if n not in DESCRIPTIVE + c.FEEDBACK and "__" not in n]
    return [name for name in c.FEEDBACK if name in columns] + sorted(own)


def event_type(name: str) -> pl.DataType:
    """The type in which the lake stores a column of events."""
    special = {c.TIME: TIME_TYPE, c.POSITION: pl.Int32(), FOLLOWS: pl.Boolean()}
    if name.endswith(c.happened_at("")):
        return TIME_TYPE
    text = name in DESCRIPTIVE or name.endswith(c.CATEGORY)
    return special.get(name, pl.String() if text else pl.Float32())


def plain(name: str) -> str:
    """`User ID`, `userId` and ` user-id` all become `user_id`."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))


def squashed(name: str) -> str:
    """What two spellings of one header have in common: `USERID` is `user_id` too."""
    return plain(name).replace("_", "")

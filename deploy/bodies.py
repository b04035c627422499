"""The JSON of `/events` and `/items`, typed by the workspace's settings, and of every reply."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    create_model,
    model_validator,
)

from watchnext.components.data.inbox import Row
from watchnext.components.data.mapping import CLOCK_SKEW, Mapping
from watchnext.components.data.schema import KINDS, READ_ONLY, Kind, Table
from watchnext.components.data.values import LARGEST
from watchnext.components.recommender.asks import STRICT, Id, Time
from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.features.clock import to_micros

MAX_ROWS: Final = 5_000
MAX_TEXT: Final = 2_000
MAX_TAGS: Final = 200
MAX_EMBEDDING: Final = 4_096


def _not_future(moment: datetime) -> datetime:
    if moment > datetime.now(UTC) + CLOCK_SKEW:
        raise ValueError("it is in the future; check the clock and the time zone")
    return moment


def _split(tags: Any) -> Any:
    if isinstance(tags, str):
        return [tag for part in tags.replace(",", "|").split("|") if (tag := part.strip())]
    return tags


def _blank_is_absent(value: Any) -> Any:
    return None if value == "" else value


_Number = Annotated[float, Field(gt=-LARGEST, lt=LARGEST)]
_Tags = Annotated[list[Id], Field(max_length=MAX_TAGS)]
_TYPES: Final[dict[Kind, Any]] = {
    "id": Id,
    "category": Id,
    "text": Annotated[str, Field(max_length=MAX_TEXT, pattern=r"^[^\x00]*$")],
    "time": Time,
    "position": Annotated[int, Field(ge=1, lt=2**31)],
    "flag": bool,
    # Sums of these must stay finite in 32 bits.
    "seconds": Annotated[float, Field(ge=0, le=1e9)],
    "number": _Number,
    "tags": Annotated[_Tags, BeforeValidator(_split, json_schema_input_type=_Tags | str)],
    "vector": Annotated[list[_Number], Field(min_length=1, max_length=MAX_EMBEDDING)],
}


class Event(BaseModel):
    """A row of the events table. One with a `query` and no item is a search."""

    model_config = STRICT

    user_id: Id
    item_id: Id | None = None
    timestamp: Annotated[Time, AfterValidator(_not_future)] | None = None
    """ISO 8601. Left out, the time of arrival."""

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.item_id is None and not getattr(self, c.QUERY):
            raise ValueError("item_id is required, or a query for a search")
        return self


class Item(BaseModel):
    """A row of the items table. What it leaves out keeps its earlier value."""

    model_config = STRICT | {"extra": "allow"}

    item_id: Id


class Upload(BaseModel):
    model_config = STRICT


def upload_model(settings: Settings, table: Table) -> type[Upload]:
    """`{"events": [...]}` or `{"items": [...]}`, with this workspace's objectives or attributes."""
    base: type[BaseModel] = Event if table == "events" else Item
    mapping = Mapping.of(settings, table, standard=True)
    kinds = mapping.kinds
    stored = (*KINDS[table], *settings.logged, *mapping.context) if table == "events" else kinds
    # A column may be called `copy` or `schema`, which a model's own attribute cannot.
    fields: dict[str, Any] = {
        mapping.context.get(name, f"{name}_" if hasattr(BaseModel, name) else name): (
            Annotated[_TYPES[kinds[name]] | None, BeforeValidator(_blank_is_absent)]
            if kinds[name] in ("id", "category")
            else _TYPES[kinds[name]] | None,
            Field(None, alias=name),
        )
        for name in stored
        if name not in (*base.model_fields, *READ_ONLY, c.VALID_FROM)
    }
    row: Any = create_model(base.__name__, __base__=base, __doc__=base.__doc__, **fields)
    rows: dict[str, Any] = {table: (Annotated[list[row], Field(max_length=MAX_ROWS)], ...)}
    return create_model(table.title(), __base__=Upload, **rows)


def as_row(model: BaseModel) -> Row:
    """As the inbox takes it: no nulls, times in microseconds, and feedback as numbers."""
    return {
        name.removesuffix("_"): _STORED.get(type(value), _same)(value)
        if name != c.AVAILABLE
        else value
        for name, value in vars(model).items()
        if value is not None
    }


def _same(value: Any) -> Any:
    return value


_STORED: Final[dict[type, Callable[[Any], Any]]] = {bool: float, datetime: to_micros}


class Accepted(BaseModel):
    model_config = STRICT

    accepted: int
    """The rows that are now on the disk, repeats included."""
    ignored: list[str] = []
    """Fields that are not attributes under `data.items` in the settings, and were not kept."""


class Video(BaseModel):
    model_config = STRICT

    item_id: str
    score: float
    sources: list[str] | None = None
    """With `explain`: the candidate sources that nominated it."""
    predictions: dict[str, float] | None = None
    """With `explain`: each objective, per impression."""
    probability: float | None = None
    """With `explain`: the chance that exploration left it at this place."""


class Reply(BaseModel):
    model_config = STRICT

    request_id: str
    """Send it back with the list's events."""
    arm: Literal["champion", "challenger", "external"]
    """`external` means: show your own list."""
    model_version: str | None
    degraded: bool
    """The list was made without a model, or without the user's stored history."""
    items: list[Video]
    next_page_token: str | None = None


class Problem(BaseModel):
    error: str

"""Where the events, items and users come from, and how their columns are read."""

import re
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from watchnext.core.settings.section import Section


def _as_text(value: Any) -> Any:
    # YAML reads an unquoted 1 or true as a number or a flag, but a file's cells are text.
    return str(value).lower() if isinstance(value, int | float) else value


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; write one like Europe/Paris") from None
    return name


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[^\W_]+(_[^\W_]+)*", name) or name != name.lower():
        raise ValueError(f"{name!r} must be lower-case words joined by underscores")
    return name


Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[str, AfterValidator(_plain_name)]
Unit = Literal["hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds"]


class Source(Section):
    path: str | None = None
    """A file, folder or glob, from the workspace; or a database URL, where $NAME is expanded."""
    query: str | None = None
    """The SELECT statement, when the path is a database URL."""
    incremental: str | None = None
    """A column of the query that rises as rows are added. Left out, every row is read each time."""
    names: list[Text] = []
    """The columns of a file that has no header."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """Between fields. Left out, it is taken from the header."""
    quoted: bool = True
    """Whether double quotes enclose fields. Off, they are ordinary characters."""
    columns: dict[Name, Text] = {}
    """watchnext's name: the name in the source."""
    units: dict[Name, Unit] = {}
    """Of durations (else seconds) and of epoch times (else told by their size)."""
    values: dict[Name, dict[Text, Text | None]] = {}
    """Replacements for a column's values, as in {available: {public: true, private: false}}."""
    decimal: Literal[".", ","] = "."
    """The decimal mark."""
    thousands: Literal[",", ".", " ", "'"] | None = None
    """The mark between groups of three digits."""
    time_zone: Annotated[str, AfterValidator(_known_zone)] = "UTC"
    """Of times that carry no offset."""
    date_order: Literal["day_first", "month_first"] | None = None
    """How to read a date such as 01/02/2024."""
    time_format: str | None = None
    """A strftime pattern, for times in any other form."""


class EventSource(Source):
    first_position: Annotated[int, Field(ge=0, le=1)] = 1
    """The position of the top of a list."""
    event_types: dict[Text, Name] = {}
    """What each event_type means: impression, search, ignore, or a feedback column."""


class AttributeSource(Source):
    categorical: list[Text] = []
    """Further columns, used as categories."""
    numeric: list[Text] = []
    """Further columns, used as numbers."""
    list_separator: Annotated[str, Field(min_length=1)] | None = None
    """Between tags. Left out, pipes or commas."""


class Expectation(Section):
    table: Literal["events", "items", "users"] = "events"
    type: str
    """A Great Expectations type, such as expect_column_values_to_be_in_set."""
    kwargs: dict[str, Any] = {}
    """Its arguments. Columns go by watchnext's names."""


class CheckSettings(Section):
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.02
    """A batch is refused when more than this share of any source's rows cannot be read."""
    history: bool = True
    """Compare each batch with recent ones."""
    min_rows: PositiveInt = 200
    """Rates are compared only between batches of at least this many new rows."""
    expectations: list[Expectation] = []
    """Your own, as in [{type: expect_column_values_to_not_be_null, kwargs: {column: device}}]."""


class DataSettings(Section):
    events: EventSource = EventSource()
    items: AttributeSource = AttributeSource()
    users: AttributeSource = AttributeSource()
    checks: CheckSettings = CheckSettings()
    offline_days: PositiveInt = 30
    """Feast's offline store keeps the rows that ingests replaced for at least this many days."""

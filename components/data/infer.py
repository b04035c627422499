"""`watchnext init`: infers the mapping and the objectives, and writes a workspace's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import polars as pl
import yaml

from watchnext.components.data import actions, names, values
from watchnext.components.data.database import is_database
from watchnext.components.data.files import LINE
from watchnext.components.data.mapping import REASON, Mapping
from watchnext.components.data.objectives import infer_objectives
from watchnext.components.data.sample import Sample, share, take_sample
from watchnext.components.data.schema import (
    EVENT_TYPE,
    EVENT_VALUE,
    KINDS,
    SESSION,
    TABLES,
    Kind,
    Table,
    plain,
)
from watchnext.components.data.settings_file import render
from watchnext.components.training.tracking_settings import write_default
from watchnext.core import columns as c
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.files import replacing
from watchnext.core.settings import Settings
from watchnext.core.settings.data import AttributeSource, EventSource, Source
from watchnext.core.workspace import SETTINGS_FILE, Workspace

MOSTLY: Final = 0.9
ENOUGH_ROWS: Final = 50
"""In a smaller table, a constant or a unique column may only look so."""


@dataclass(frozen=True)
class Inference:
    workspace: Workspace
    ignored: dict[Table, dict[str, str]]
    """For each table that was read, the columns left out and why."""


def init_workspace(
    folder: str | Path,
    events: str | Path,
    items: str | Path | None = None,
    users: str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
    force: bool = False,
) -> Inference:
    """`overrides` are `KEY=VALUE` strings, which settle what the data leaves open."""
    root = Path(folder).resolve()
    if (root / SETTINGS_FILE).exists() and not force:
        raise SettingsError(
            f"{root / SETTINGS_FILE} exists. Edit it, or replace it with `init --force`."
        )
    quoted = [_quoted(override) for override in overrides]
    given = Settings().with_overrides(quoted)
    samples: dict[Table, Sample] = {}
    for table, path in zip(TABLES, (events, items, users), strict=True):
        if path is not None:
            source = getattr(given.data, table)
            chosen = source.model_dump(exclude_defaults=True) | {"path": _stored(path, root)}
            # A choice of the default, such as decimal=., settles a question too.
            for key in type(source).model_fields:
                if any(override.startswith(f"data.{table}.{key}=") for override in overrides):
                    chosen[key] = getattr(source, key)
            if table == "events":
                own = {
                    name: name
                    for name in (*given.logged, *given.features.context)
                    if name not in KINDS[table]
                }
                chosen["columns"] = own | source.columns
            samples[table] = take_sample(table, type(source)(**chosen), root)
    sources: dict[str, Source] = {
        table: _events(sample) if table == "events" else _attributes(sample)
        for table, sample in samples.items()
    }
    settings = given.model_copy(update={"data": given.data.model_copy(update=sources)})
    rows = {table: _tried(settings, sample) for table, sample in samples.items()}
    objectives = infer_objectives(rows["events"], samples["events"])
    settings = settings.model_copy(update={"objectives": objectives})
    settings = settings.with_overrides([o for o in quoted if o.startswith("objectives.")])
    ignored = {table: sample.ignored for table, sample in samples.items()}
    with replacing(root / SETTINGS_FILE) as scratch:
        scratch.write_text(render(settings, ignored), encoding="utf-8")
    write_default(root)
    return Inference(Workspace.open(root), ignored)


def infer_attributes(table: Table, path: str | Path, root: Path) -> AttributeSource:
    """The mapping of an items or users file that the settings say nothing about."""
    return _attributes(take_sample(table, AttributeSource(path=str(path)), root))


def _quoted(override: str) -> str:
    """Values such as `,`, `%d/%m/%y` or a SQL statement are text, though not plain YAML."""
    key, equals, value = override.partition("=")
    if key.startswith("data.") and equals and value[:1] not in ("[", "{"):
        return f"{key}={yaml.safe_dump(value)}"
    return override


def _stored(path: str | Path, root: Path) -> str:
    """Relative to the workspace when inside it, so that the two can move together."""
    scheme = "sqlite:///"
    if str(path).startswith(scheme):
        return scheme + _stored(str(path).removeprefix(scheme), root)
    if is_database(str(path)):
        return str(path)
    place = Path(path).expanduser()
    place = place.parent.resolve() / place.name
    return str(place.relative_to(root) if place.is_relative_to(root) else place)


def _events(sample: Sample) -> EventSource:
    columns, settings = sample.columns, sample.settings
    if SESSION in columns and len(sample.text(columns[c.USER])) == len(
        sample.text(columns[c.TIME])
    ):
        sample.ignored[columns.pop(SESSION)] = "every row has a user"
    if EVENT_TYPE in columns:
        _event_types(sample)
    if EVENT_TYPE not in columns:
        columns.pop(EVENT_VALUE, None)
    sample.settle_marks(
        [columns[n] for n in (c.WATCH_SECONDS, c.RATING, EVENT_VALUE) if n in columns]
    )
    sample.settle_time(c.TIME)
    bare = plain(columns.get(c.WATCH_SECONDS, "")) in ("watch", "watched", "play")
    if bare and _fits(sample, c.WATCH_SECONDS, "flag"):
        # A "watched" of yes and no is a click, not a time.
        columns.setdefault(c.CLICK, columns.pop(c.WATCH_SECONDS))
    for name in (*names.FLAGS, c.POSITION):
        kind: Kind = "number" if name == c.POSITION else "flag"
        # Under the exact name of a standard column, other values are errors to report.
        standard = (
            name == c.CLICK or name in KINDS["events"] and plain(columns.get(name, "")) == name
        )
        if name in columns and not standard and not _fits(sample, name, kind):
            sample.ignored[columns.pop(name)] = f"its values are not those of a {name} column"
    if c.POSITION in columns:
        places = sample.text(columns[c.POSITION])
        # A few stray zeros are bad rows, not the top of every list.
        if (places == "0").sum() > (places == "1").sum() / 10:
            settings.setdefault("first_position", 0)
    types = settings.get("event_types", {})
    if c.WATCH_SECONDS in columns:
        column = columns[c.WATCH_SECONDS]
        sample.settle_duration(c.WATCH_SECONDS, column, sample.cells[column])
    elif EVENT_VALUE in columns and c.WATCH_SECONDS in types.values():
        watches = [name.lower() for name, meaning in types.items() if meaning == c.WATCH_SECONDS]
        kinds = values.parse(sample.cells[columns[EVENT_TYPE]], "category").str.to_lowercase()
        cells = sample.cells[columns[EVENT_VALUE]].filter(kinds.is_in(watches))
        sample.settle_duration(c.WATCH_SECONDS, columns[EVENT_VALUE], cells)
    for column in sample.unmapped:
        sample.ignored[column] = "not known to be context or feedback"
    return EventSource(**settings)


def _event_types(sample: Sample) -> None:
    columns = sample.columns
    chosen = {key.lower(): value for key, value in sample.settings.get("event_types", {}).items()}
    meanings = {word: key for key, words in names.EVENT_TYPES.items() for word in words.split()}
    types = {}
    for value in sample.text(columns[EVENT_TYPE]).str.to_lowercase().unique().sort():
        word = plain(value).removeprefix("video_").removeprefix("item_")
        types[value] = meanings.get(word, actions.IGNORE)
    if EVENT_VALUE not in columns:
        absent = {c.WATCH_SECONDS: c.CLICK, c.RATING: actions.IGNORE}
        types = {k: absent.get(v, v) if v not in columns else v for k, v in types.items()}
    seen = sample.text(columns[EVENT_TYPE]).str.to_lowercase()
    unshown = actions.IMPRESSION not in types.values()
    if unshown and 0 < (seen == "click").sum() < (seen == "view").sum():
        # Beside rarer clicks, a view is the list being seen.
        types["view"] = actions.IMPRESSION
    types |= chosen
    exact = plain(columns[EVENT_TYPE]) == EVENT_TYPE
    if not chosen and (c.CLICK in columns or set(types.values()) <= {actions.IGNORE}):
        if exact and len(types) > 1 and c.CLICK not in columns:
            problem = f"none of the event types ({', '.join(list(types)[:20])}) is a usual one"
            raise sample.unsettled(problem, "event_types.TYPE=click")
        del columns[EVENT_TYPE]
    else:
        sample.settings["event_types"] = types


def _attributes(sample: Sample) -> AttributeSource:
    columns, settings = sample.columns, sample.settings
    listed = {*settings.get("categorical", []), *settings.get("numeric", [])}
    others = [column for column in sample.unmapped if column not in listed]
    for column in others:
        if names.is_counter(column) and c.VALID_FROM not in columns:
            sample.ignored[column] = "a counter in an undated table would leak the future"
    others = [column for column in others if column not in sample.ignored]
    numberlike = [
        n for n in others if share(sample.text(n).str.contains(r"^[-+\d\s.,']+$")) > MOSTLY
    ]
    amounts = [n for n in numberlike if not names.is_code(n)]
    sample.settle_marks(amounts + [columns[n] for n in (c.DURATION,) if n in columns])
    for name in (c.PUBLISHED, c.VALID_FROM):
        if name in columns:
            sample.settle_time(name)
    if c.DURATION in columns:
        sample.settle_duration(c.DURATION, columns[c.DURATION], sample.cells[columns[c.DURATION]])
    if c.TAGS in columns:
        tags = sample.text(columns[c.TAGS])
        for mark in "|;":
            if tags.str.contains(mark, literal=True).any():
                settings.setdefault("list_separator", mark)
    source = AttributeSource(**settings)
    for column in others:
        text = sample.text(column)
        distinct, large = text.n_unique(), len(text) >= ENOUGH_ROWS
        raw = sample.cells[column].unique()
        numbers = values.parse(raw, "number", source)
        numeric = share(~values.unreadable(raw, numbers, "number")) > MOSTLY and numbers.count() > 0
        dated = raw.dtype.is_temporal() or share(text.str.contains(r"^\d{4}-\d\d-\d\d")) > MOSTLY
        if not plain(column) or plain(column) in KINDS[sample.table] or "unnamed" in plain(column):
            sample.ignored[column] = "it has no name of its own"
        elif distinct == 0 or distinct == 1 and len(text) == sample.cells.height and large:
            sample.ignored[column] = "the same in every row" if distinct else "no plain values"
        elif dated:
            sample.ignored[column] = "a date"
        elif numeric and not names.is_code(column) and not text.str.contains(r"^0\d").any():
            settings.setdefault("numeric", []).append(column)
        elif large and distinct > len(text) / 2:
            sample.ignored[column] = "different in most rows"
        else:
            settings.setdefault("categorical", []).append(column)
    return AttributeSource(**settings)


def _fits(sample: Sample, name: str, kind: Kind) -> bool:
    source = Source(values=sample.settings.get("values", {}))
    cells = values.replaced(sample.cells[sample.columns[name]].alias(name), source).drop_nulls()
    return share(values.unreadable(cells, values.parse(cells, kind), kind)) < 1 - MOSTLY


def _tried(settings: Settings, sample: Sample) -> pl.DataFrame:
    """Reads the sample as ingest will, so that a mapping which cannot work is not written."""
    rows, rejected = Mapping.of(settings, sample.table).read([sample.cells], sample.origin)
    if rejected.height > rows.height:
        raise DataError(
            f"{sample.origin}: most rows cannot be read. Line {rejected[LINE][0]}: "
            f"{rejected[REASON][0]}. Init takes such settings as `--set KEY=VALUE`."
        )
    if rows.is_empty():
        raise DataError(f"{sample.origin} has no rows to use. Export it again.")
    if c.AVAILABLE in rows and not rows[c.AVAILABLE].fill_null(True).any():
        problem = f"by column {sample.columns[c.AVAILABLE]}, no item is available"
        raise sample.unsettled(problem, "values.available={0: true, 1: false}")
    return rows

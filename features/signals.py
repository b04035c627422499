"""Splits impressions into the kinds of event that histories hold, each at its own time."""

from collections.abc import Mapping

import polars as pl

from watchnext.core import columns as c
from watchnext.core.settings.objectives import Objective
from watchnext.features.exposure import FIRST_RATE

IMPRESSION, WATCH, LIKED, DISLIKED = BASE_KINDS = ("impression", "watch", "liked", "disliked")
SEARCH = "search"
EXPECTED = "expected_clicks__"
KIND, AMOUNT, TOKEN = "kind", "amount", "token"


def kinds_for(objectives: Mapping[str, Objective]) -> tuple[str, ...]:
    """An objective's kind carries a prefix, since a feedback column may have any name."""
    return BASE_KINDS + tuple(kind_of(name) for name in objectives if name != c.CLICK)


def kind_of(objective: str) -> str:
    return f"gave_{objective}"


def is_watch(columns: list[str]) -> pl.Expr:
    if c.CLICK not in columns:
        return pl.col(c.ITEM).is_not_null()
    played = pl.col(c.WATCH_SECONDS) > 0 if c.WATCH_SECONDS in columns else pl.lit(False)
    return pl.coalesce(pl.col(c.CLICK) > 0, played, False)


def watched_at(columns: list[str]) -> pl.Expr:
    """Null for a row that was not watched."""
    clicked = [c.happened_at(c.CLICK)] if c.CLICK in columns else []
    return pl.when(is_watch(columns)).then(pl.coalesce(*clicked, c.TIME))


def verdict_at(objectives: Mapping[str, Objective], columns: list[str], kind: str) -> pl.Expr:
    """When the row was first `LIKED` or `DISLIKED`, or null if it never was."""
    times = [pl.lit(None, pl.Datetime("us", "UTC"))]
    for name, objective in objectives.items():
        if objective.role != "satisfaction" or name not in columns:
            continue
        if objective.liked_from is not None:
            liked = pl.col(name) >= objective.liked_from
            times.append(pl.when(liked if kind == LIKED else ~liked).then(c.happened_at(name)))
        elif objective.kind == "binary" and objective.negative == (kind == DISLIKED):
            times.append(pl.when(pl.col(name) > 0).then(c.happened_at(name)))
    return pl.min_horizontal(times)


def signals(
    events: pl.DataFrame, objectives: Mapping[str, Objective], keep: tuple[str, ...] = ()
) -> pl.DataFrame:
    """Rows of user, item, kind (an index into `kinds_for`), time and amount, in no set order."""
    columns, one = events.columns, pl.lit(1.0)
    parts = {}
    if c.CLICK in columns:
        parts[IMPRESSION] = (
            pl.col(c.TIME),
            pl.col(EXPECTED) if EXPECTED in columns else pl.lit(FIRST_RATE),
        )
    parts[WATCH] = (watched_at(columns), one)
    for kind in (LIKED, DISLIKED):
        parts[kind] = (verdict_at(objectives, columns, kind), one)
    for name, objective in objectives.items():
        if name != c.CLICK and name in columns:
            given = pl.col(name) > 0 if objective.kind == "binary" else pl.col(name).is_not_null()
            if objective.observed == "click":
                given &= is_watch(columns)
            parts[kind_of(name)] = (pl.when(given).then(c.happened_at(name)), pl.col(name))
    kinds, rows = kinds_for(objectives), events.lazy().filter(pl.col(c.ITEM).is_not_null())
    return pl.concat(
        rows.select(
            *(keep or (c.USER, c.ITEM)),
            pl.lit(kinds.index(kind), pl.Int8).alias(KIND),
            time.alias(c.TIME),
            amount.cast(pl.Float32).alias(AMOUNT),
        ).drop_nulls(c.TIME)
        for kind, (time, amount) in parts.items()
    ).collect()


def words(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().str.extract_all(r"\w+")


def search_tokens(events: pl.DataFrame) -> pl.DataFrame:
    """Rows of user, time and token: each search's unigrams and bigrams, in time order."""
    if c.QUERY not in events.columns:
        return events.clear().select(c.USER, c.TIME, pl.lit("").alias(TOKEN))
    unigrams = words(pl.col(c.QUERY))
    bigrams = unigrams.list.eval((pl.element() + " " + pl.element().shift(-1)).drop_nulls())
    return (
        events.filter(pl.col(c.QUERY).is_not_null())
        .select(c.USER, c.TIME, unigrams.list.concat(bigrams).alias(TOKEN))
        .explode(TOKEN)
        .drop_nulls(TOKEN)
        .unique()
        .sort(c.TIME, TOKEN)
    )

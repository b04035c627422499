"""Tries plug-ins and context columns before training, and refuses what serving could not repeat."""

import ast
import importlib.util
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from watchnext.components.plugins.inputs import PLACE, USER
from watchnext.components.plugins.learnt import OwnFeature, OwnSource, own_features, own_sources
from watchnext.components.plugins.parts import Part, is_learnt, load, parts_of
from watchnext.components.recommender.own_rules import OwnRule
from watchnext.components.retrieval.popular import DEFAULT_HALF_LIFE, trending_scores
from watchnext.components.retrieval.source import Nominations
from watchnext.core import columns as c
from watchnext.core.errors import DataError, PluginError
from watchnext.core.settings import Settings
from watchnext.core.settings.plugins import Plugin
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.rows import Context, Layout, queries_from
from watchnext.features.state import Items, Queries

REQUESTS, ALONE, VIDEOS = 400, 16, 8
CLOCKS = (".datetime.now", ".utcnow", ".Timestamp.now", ".today", ".time_ns")
READERS = ("open", "loadtxt", "genfromtxt", "fromfile")
# A column is feedback in disguise when its usual value is this much rarer on watches.
TELLING_GAP, ENOUGH_ROWS = 0.7, 30

logger = logging.getLogger(__name__)


def rehearse(root: Path, settings: Settings, log: Log) -> None:
    for name, column in settings.features.context_columns.items():
        _known_beforehand(name, column, log)
    if not settings.plugins:
        return
    for plugin in settings.plugins:
        for line, problem in (*_outside_inputs(plugin, root), *_unknown_attributes(plugin, log)):
            raise PluginError(f"Plug-in {plugin.file}, line {line}: {problem}")
    rows = np.unique(np.linspace(0, len(log.time) - 1, REQUESTS, dtype=np.int64))
    queries, items, item = log.queries_at(rows), log.snapshot(log.end), log.item[rows]
    layout = Layout(log.kinds, log.users.numbers.names, 0, 0, log.end)
    stranger = queries_from([{}], [Context(None, log.end)], log.catalog.ids, layout, 1)
    few = item[:VIDEOS]
    asker = np.zeros(len(few), np.int64)
    for feature in own_features(settings):
        _same_alone(feature, queries, items, item)
        feature(stranger, items.catalog, asker, few)
    for source in own_sources(settings).values():
        _same_list_alone(source, queries, items, stranger)
    for part in parts_of(settings, "hide", "rerank"):
        given = {c.SCORE: np.ones(len(few)), PLACE: asker + 1} if part.kind == "rerank" else {}
        for asking in (queries.take(slice(-1, None)), stranger):
            OwnRule(part, settings).values(asking, items, asker, few, **given)


def _outside_inputs(plugin: Plugin, root: Path) -> Iterator[tuple[int, str]]:
    """What the bundle would not hold: the present time, files, and the workspace's other code."""
    serves, learnt = any(part.kind != "gate" for part in load(plugin)), is_learnt(plugin)
    for node in ast.walk(ast.parse(plugin.source or "")) if serves else ():
        if isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            last = called.rpartition(".")[2]
            if _reads_clock(node):
                yield node.lineno, f"{called} is not the time of a logged request. Use `timestamp`."
            if learnt and (last in READERS or last.startswith(("read_", "scan_"))):
                advice = "Put the values in the items or users table, which keeps their history."
                yield node.lineno, f"a file read by {called} could hold the future. {advice}"
        elif isinstance(node, ast.Import | ast.ImportFrom):
            plain = isinstance(node, ast.Import)
            for name in [a.name for a in node.names] if plain else [getattr(node, "module", "")]:
                if _is_local((name or "").partition(".")[0], root):
                    advice = "Copy what it needs into the plug-in, or install it as a package."
                    yield node.lineno, f"{name} would not travel with the model. {advice}"


def _reads_clock(call: ast.Call) -> bool:
    """`datetime.time(22)` and Polars' `dt.time()` do not."""
    called = f".{ast.unparse(call.func)}"
    if called.endswith(".time"):
        return called in (".time", ".time.time") and not call.args and not call.keywords
    return called.endswith(CLOCKS)


def _unknown_attributes(plugin: Plugin, log: Log) -> Iterator[tuple[int, str]]:
    """A request cannot tell a misspelt attribute from one that its user lacks."""
    known = [USER + name for name in log.users.frame.columns if name not in (c.USER, c.VALID_FROM)]
    for node in ast.walk(ast.parse(plugin.source or "")):
        name = node.value if isinstance(node, ast.Constant) else None
        if isinstance(name, str) and re.fullmatch(r"user\.\w+", name) and name not in known:
            line = getattr(node, "lineno", 1)
            yield line, f"there is no {name}. Users have: {', '.join(known) or 'no attributes'}."


def _is_local(package: str, root: Path) -> bool:
    spec = importlib.util.find_spec(package) if package else None
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(Path(place).resolve().parent == root for place in places if place and "/" in place)


def _same_alone(feature: OwnFeature, queries: Queries, items: Items, item: Array) -> None:
    """Training asks about one video in each of many requests, and serving the other way round."""

    def values(rows: Array, query: Array, videos: Array) -> Array:
        return feature(queries.take(rows), items.catalog, query, videos).values[:, 0]

    every = np.arange(len(item))
    trained, agree = values(every, every, item), []
    shuffled = np.random.default_rng(0).permutation(every)
    agree.append(_close(values(shuffled, every, item[shuffled]), trained[shuffled]))
    for row in np.argsort(trained)[np.linspace(0, len(item) - 1, ALONE, dtype=np.int64)]:
        videos = np.roll(item, VIDEOS // 2 - row)[:VIDEOS]
        served = values(np.array([row]), np.zeros(len(videos), np.int64), videos)
        agree.append(_close(served[videos == item[row]], trained[row]))
    if not all(agree):
        raise _depends_on_batch(feature.part, "pair's value")


def _same_list_alone(source: OwnSource, queries: Queries, items: Items, stranger: Queries) -> None:
    nominate, size = source.bind(items, trending_scores(items, DEFAULT_HALF_LIFE)), source.part.size

    def listed(found: Nominations, row: int) -> Array:
        return found.item[found.start[row] : found.end[row]][:size]

    together = nominate(queries, np.full(len(queries), size))
    nominate(stranger, np.array([size]))
    for row in np.linspace(0, len(queries) - 1, ALONE, dtype=np.int64):
        alone = listed(nominate(queries.take(slice(row, row + 1)), np.array([size])), 0)
        # Sums in another order can move a video that is tied with the next.
        if len(np.setxor1d(alone, listed(together, row))) > max(size // 5, 2):
            raise _depends_on_batch(source.part, "request's list")


def _depends_on_batch(part: Part, what: str) -> PluginError:
    return PluginError(
        f"{part}: a {what} changes with the rest of the batch, or by chance. In training the rest "
        "holds later requests, so it would leak. Aggregate only over one request's history, and "
        'join with maintain_order="left".'
    )


def _close(left: Array, right: Array) -> bool:
    return bool(np.allclose(left, right, rtol=1e-4, atol=1e-6, equal_nan=True))


def _known_beforehand(name: str, column: str, log: Log) -> None:
    if column not in log.rows or not log.rows[column].count():
        logger.warning("features.context.%s: the lake has no values for it yet.", name)
        return
    value, day = pl.col(column), pl.col(c.TIME).dt.date()
    rows = log.rows.select(c.USER, c.TIME, value, watched__=log.watched)
    rows = rows.filter(value.is_not_null().any().over(c.USER, day))
    watched, passed = rows.filter("watched__")[column], rows.filter(~pl.col("watched__"))[column]
    if min(len(watched), len(passed)) < ENOUGH_ROWS:
        return
    usual = passed.mode()[0]
    shares = [side.eq_missing(usual).sum() / len(side) for side in (passed, watched)]
    if shares[0] - shares[1] > TELLING_GAP:
        raise DataError(
            f"features.context.{name} is {'empty' if usual is None else usual} on {shares[0]:.0%} "
            f"of the videos passed over and {shares[1]:.0%} of those watched, so it gives the "
            "click away. Send it with every impression, or make it an objective."
        )

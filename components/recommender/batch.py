"""Lists for many users, and predictions for many pairs, as of the end of the log."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from watchnext.components.cluster.spread import spread
from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.elsewhere import Portable
from watchnext.components.recommender.funnel import BATCH, Funnel
from watchnext.components.recommender.model import Model
from watchnext.components.retrieval.pool import places
from watchnext.core import columns as c
from watchnext.core.progress import track
from watchnext.core.settings.compute import ComputeSettings
from watchnext.features.clock import NEVER, micros
from watchnext.features.context import only_used
from watchnext.features.log import Log, contexts
from watchnext.features.rows import Context, UserRow

READ_BATCH = 1_000 * BATCH
PAIR_BATCH = 1_000
# Fewer users are answered here before a Ray worker could have loaded the model.
SPREAD_FROM = 2_000
Asked = tuple[list[str], list[UserRow]]


def recommend_users(recommender: Recommender, user_ids: Sequence[str], k: int) -> pl.DataFrame:
    """`user_id, item_id, rank, score`, in the order asked."""
    users, binding = list(dict.fromkeys(user_ids)), recommender.binding
    compute, bundle, size = recommender.settings.compute, recommender.bundle, READ_BATCH
    step: Callable[[Asked], pl.DataFrame] = partial(_lists, binding, k)
    if compute.ray and bundle and len(users) >= SPREAD_FROM:
        portable = Portable.of(recommender, bundle)
        size = min(size, BATCH * math.ceil(len(users) / BATCH / compute.workers))
        step = lambda asked: _lists(portable.binding, k, asked)  # noqa: E731
    else:
        compute = ComputeSettings()
    groups = [users[first : first + size] for first in range(0, max(len(users), 1), size)]
    parts = ((group, recommender.users.rows(group, binding)) for group in groups)
    return pl.concat(spread(compute, step, parts, "Recommending", len(groups)))


def _lists(binding: Binding, k: int, asked: Asked) -> pl.DataFrame:
    users, rows = asked
    queries = binding.queries(rows, [Context(user, binding.end) for user in users])
    found = [(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0))]
    for first in track(range(0, len(users), BATCH), "Users"):
        scored = binding.funnel.recommend(queries.take(slice(first, first + BATCH)), k)
        found.append((scored.pool.query + first, scored.pool.item, scored.score))
    query, item, score = (np.concatenate(column) for column in zip(*found, strict=True))
    return pl.DataFrame(
        {
            c.USER: pl.Series(users, dtype=pl.String).gather(query),
            c.ITEM: binding.ids.series.gather(item),
            c.RANK: places(query) + 1,
            c.SCORE: score,
        }
    )


def score_pairs(model: Model, log: Log, pairs: pl.DataFrame) -> pl.DataFrame:
    """Each objective for each row, from features as they were before its time, and the score.

    The score also takes the sources' ranks, which are as of the end of the log.
    `log` must name every user and item of `pairs`.
    """
    time = micros(pairs[c.TIME]) if c.TIME in pairs.columns else np.full(len(pairs), NEVER)
    time = np.where(time > NEVER, time, log.end)
    user, item = log.users.ids.index(pairs[c.USER]), log.catalog.ids.index(pairs[c.ITEM])
    # Rows of one request share its sources' work.
    pairs = only_used(pairs, model.settings)
    named = {*c.CONTEXT, c.CONTEXT_ITEM, *filter(c.is_context, pairs.columns)}
    request = pairs.select(c.USER, pl.col(sorted(named & set(pairs.columns))))
    request = request.with_columns(pl.Series(c.TIME, time)).select(
        pl.struct(pl.all()).rank("dense")
    )
    query = request.to_series().to_numpy().astype(np.int64) - 1
    order, first = np.argsort(query, kind="stable"), np.unique(query, return_index=True)[1]
    queries = replace(
        log.queries(user[first], time[first]), **contexts(pairs[first], log.catalog.ids)
    )
    funnel, names = Funnel(model, log.snapshot(log.end)), [*model.settings.objectives, c.SCORE]
    found = np.empty((len(pairs), len(names)))
    for start in track(range(0, len(pairs), PAIR_BATCH), "Scoring"):
        rows = order[start : start + PAIR_BATCH]
        asked = queries.take(slice(query[rows[0]], query[rows[-1]] + 1))
        pool = funnel.locate(asked, query[rows] - query[rows[0]], item[rows])
        scored = funnel.score(asked, pool, log.items(item[rows], time[rows]))
        found[rows] = np.column_stack([scored.predictions, scored.score])
    return pairs.select(c.USER, c.ITEM).hstack(pl.DataFrame(found, names, orient="row"))

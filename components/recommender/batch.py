"""Lists for many users, and predictions for many pairs, as of the end of the log."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.funnel import BATCH, Funnel, places
from watchnext.components.recommender.model import Model
from watchnext.core import columns as c
from watchnext.core.progress import track
from watchnext.features.clock import NEVER, micros
from watchnext.features.context import only_used
from watchnext.features.log import Log, contexts

READ_BATCH = 1_000 * BATCH
PAIR_BATCH = 1_000


def recommend_users(recommender: Recommender, user_ids: Sequence[str], k: int) -> pl.DataFrame:
    """`user_id, item_id, rank, score`, in the order asked."""
    users, binding = (
        pl.Series(c.USER, list(dict.fromkeys(user_ids)), pl.String),
        recommender.binding,
    )
    found = [(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0))]
    for first in track(range(0, len(users), BATCH), "Recommending"):
        if (within := first % READ_BATCH) == 0:
            queries = recommender.queries_of(users[first : first + READ_BATCH].to_list(), binding)
        scored = binding.funnel.recommend(queries.take(slice(within, within + BATCH)), k)
        found.append((scored.pool.query + first, scored.pool.item, scored.score))
    query, item, score = (np.concatenate(column) for column in zip(*found, strict=True))
    return pl.DataFrame(
        {
            c.USER: users.gather(query),
            c.ITEM: binding.ids.series.gather(item),
            c.RANK: places(query) + 1,
            c.SCORE: score,
        }
    )


def score_pairs(model: Model, log: Log, pairs: pl.DataFrame) -> pl.DataFrame:
    """Each objective and the final score for each row, from what was known before its time.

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

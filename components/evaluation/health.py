"""Whether a model works at all on today's features, whatever the quality of its lists."""

import time

import numpy as np

from watchnext.components.ranking.examples import row_features
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.model import Model
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.rows import Context, items_from, queries_from
from watchnext.features.store import Snapshot, Store

USERS, K = 40, 10


def health(model: Model, log: Log, store: Store) -> dict[str, float]:
    """Makes real requests, through Feast, for recent users and for the heaviest one."""
    snapshot = Snapshot.read(store.items_file)
    funnel = Funnel(model, items_from(snapshot.rows, snapshot.layout))
    recent = np.arange(len(log.time))[-5_000:]
    rows = recent[:: len(recent) // USERS + 1]
    rows = np.append(rows, np.flatnonzero(log.user == np.bincount(log.user).argmax())[-1])
    users = [log.users.ids.names[user] for user in log.user[rows]]
    ids, limit = funnel.items.catalog.ids, model.settings.features.history_length
    stored, seconds, broken = [], [], 0
    for user in users:
        started = time.perf_counter()
        stored.append(store.read_user(user))
        query = queries_from(stored[-1:], [Context(user, log.end)], ids, snapshot.layout, limit)
        scored = funnel.recommend(query, K)
        seconds.append(time.perf_counter() - started)
        possible = (funnel.items.open_from <= log.end).sum() - query.watched.lengths[0]
        if funnel.rules.hiders:
            possible = len(funnel.showable(query, K, [query.watched], None))
        broken += len(scored.score) < min(K, possible) or not np.isfinite(scored.terms).all()

    served = queries_from(stored, [Context(u, log.end) for u in users], ids, snapshot.layout, limit)
    videos = ids.index(log.catalog.ids.names[item] for item in log.item[rows])
    now, shape = np.full(len(rows), log.end), model.facts.shape
    trained = row_features(
        log.queries(log.user[rows], now), log.items(log.item[rows], now), shape.priors, model.own
    )
    differing = [
        name not in online.names or not _agree(offline[name], online[name])
        for offline, online, used in zip(
            trained,
            row_features(served, funnel.items.take(videos), shape.priors, model.own),
            (shape.query_features, shape.item_features, shape.pair_features),
            strict=True,
        )
        for name in used
        if name in offline.names
    ]
    return {
        "broken_lists": broken,
        "latency_ms": 1e3 * float(np.median(seconds)),
        "features_differing": sum(differing),
        "index_recall": model.neural.recall(funnel.items, served) if model.neural else 1.0,
    }


def _agree(left: Array, right: Array) -> bool:
    return bool(np.allclose(left, right, rtol=1e-3, atol=1e-7, equal_nan=True))

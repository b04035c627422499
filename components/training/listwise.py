"""Examples for the relevance head, from sources that have not yet seen what was watched."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from watchnext.components.evaluation import replay
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.model import Model
from watchnext.components.retrieval.pool import places
from watchnext.components.training import loop
from watchnext.components.training.timeline import steps
from watchnext.components.training.weights import satisfied
from watchnext.features.log import Log

POSITIVES, SLOTS = 8, 40
TICKS, REPEATS = 4, 4


@dataclass(frozen=True)
class ListExamples:
    inputs: Tensor  # [queries, SLOTS, features]
    situation: Tensor  # [queries, situations]
    weight: Tensor  # [queries, SLOTS]: above zero for videos watched with no sign of dislike
    negative: Tensor

    def take(self, queries: slice) -> "ListExamples":
        return ListExamples(*(column[queries] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.inputs)


def collect(
    model: Model, log: Log, start: int, end: int, horizon: int, most: int, ticks: int = TICKS
) -> list[ListExamples]:
    """About `most` requests from `start` to `end`, answered for by watches before `horizon`.

    Items are as of the last tick, just as they are as of the last ingest in serving.
    """
    parts, cuts = [], steps(log, start, end, ticks)
    for tick, until in zip(cuts, cuts[1:], strict=False):
        ahead, now = replay.watches(log, tick, horizon), replay.watches(log, tick, until)
        ahead = ahead[: max(int(log.watched.sum()) // 10, len(now))]
        if not len(now):
            continue
        funnel, share = Funnel(model, log.snapshot(tick)), max(most // (len(cuts) - 1), 3)
        users = replay.watchers(log, ahead, tick, True, 2 * share // 3)
        # A log of few users gives its examples by asking for each of them several times.
        repeats = min(share // max(2 * len(users), 1), REPEATS) or 1
        asked = loop.sample(now[loop.capped(log.user[now], 4 * repeats)], share // 3)
        waiting = replay.at_cut(log, ahead, tick, users)
        for requests in (*[waiting] * repeats, replay.at_watches(log, asked, ahead)):
            parts += [_examples(funnel, part, log) for part in requests.parts(256)]
    return [part for part in parts if len(part)]


def _examples(funnel: Funnel, requests: replay.Replay, log: Log) -> ListExamples:
    queries = requests.queries
    pool = funnel.candidates(queries, 1, [queries.watched])
    watched = np.append(satisfied(log, requests.row), False)[requests.outcomes(pool)]
    # Each query keeps a few of its watched videos, and fills its slots with random others.
    order = np.argsort(2.0 * pool.query + ~watched + 0.999 * torch.rand(len(pool)).numpy())
    order = order[~watched[order] | (places(pool.query[order]) < POSITIVES)]
    hits = np.bincount(pool.query[order], watched[order], len(queries))
    order = order[(places(pool.query[order]) < SLOTS) & (hits[pool.query[order]] > 0)]
    pool, watched = pool.take(order), watched[order]
    features, situation = funnel.relevance_inputs(queries, pool)
    count = int((hits > 0).sum())
    at = np.cumsum(hits > 0)[pool.query] - 1, places(pool.query)
    inputs = torch.zeros(count, SLOTS, features.shape[1], dtype=torch.float16)
    weight, negative = np.zeros((count, SLOTS), np.float32), np.zeros((count, SLOTS), bool)
    inputs[at] = features.half()
    weight[at], negative[at] = watched / np.sqrt(hits[pool.query]), ~watched
    return ListExamples(
        inputs, situation[torch.from_numpy(hits > 0)], *map(torch.from_numpy, (weight, negative))
    )

"""A model's lists and predictions on a window of the log that it has not seen."""

from dataclasses import dataclass, field

import numpy as np
import torch

from watchnext.components.evaluation import estimates, replay
from watchnext.components.evaluation.estimates import Estimate
from watchnext.components.ranking.examples import Examples
from watchnext.components.recommender.funnel import BATCH, Funnel
from watchnext.components.recommender.model import TRENDING, Model
from watchnext.components.retrieval.pool import places
from watchnext.components.training import loop
from watchnext.components.training.weights import satisfied
from watchnext.core.settings.serving import RuleSettings
from watchnext.features.clock import FOREVER
from watchnext.features.ids import Array
from watchnext.features.log import Log

K = 10
RETURNING_USERS, NEW_USERS, IMPRESSIONS = 3_000, 500, 100_000


@dataclass
class Evaluation:
    metrics: dict[str, Estimate] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    """Measurements that have no interval."""
    labels: Array = field(default_factory=lambda: np.empty((0, 0)))
    predictions: Array = field(default_factory=lambda: np.empty((0, 0)))
    expert_use: Array = field(default_factory=lambda: np.empty((0, 0)))  # [objectives, experts]


class Window:
    """The users and impressions on which models are judged: the same ones for every model.

    Lists are made at `start`, and judged on the videos that each user then watches for the first
    time and does not dislike. Predictions are made at each impression's own time and position.
    """

    def __init__(self, log: Log, start: int, end: int, rules: RuleSettings | None = None) -> None:
        self.log, self.start, self.items, self.rules = log, start, log.snapshot(start), rules
        liked = replay.watches(log, start, end)
        liked = liked[satisfied(log, liked)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.returning, self.new = (
                replay.at_cut(log, liked, start, replay.watchers(log, liked, start, known, most))
                for known, most in ((True, RETURNING_USERS), (False, NEW_USERS))
            )
            self.rows = loop.sample(log.between(start, end), IMPRESSIONS)

    def evaluate(self, model: Model) -> Evaluation:
        if model.facts.seen_until > self.start:
            raise ValueError("A model cannot be judged on events that it has seen.")
        found, funnel = Evaluation(), Funnel(model, self.items, self.rules)
        self._lists(funnel, found)
        self.predictions(model, found)
        return found

    def _lists(self, funnel: Funnel, found: Evaluation) -> None:
        for prefix, requests in (("", self.returning), ("new_users.", self.new)):
            lists = np.full((len(requests), K), -1)
            for first in range(0, len(requests), BATCH):
                top = funnel.recommend(requests.queries.take(slice(first, first + BATCH)), K).pool
                lists[top.query + first, places(top.query)] = top.item
            found.metrics |= _list_metrics(prefix, requests, lists)
            if not prefix and len(requests):
                distinct = len(np.unique(lists[lists >= 0]))
                found.figures["coverage"] = distinct / max(
                    (self.items.open_from < FOREVER).sum(), 1
                )
        queries = self.returning.queries
        offered = funnel.shortlists(queries, [queries.watched])
        for name, lists in zip(funnel.model.sources, offered.item, strict=True):
            found.metrics |= _list_metrics(f"source.{name}.", self.returning, lists[:, :K])
        if funnel.rules.hiders:  # Or the baseline would win by showing what the model may not.
            shown = funnel.showable(queries, K, [queries.watched], None)
            shown = shown.take(np.lexsort((-funnel.trending[shown.item], shown.query)))
            shown, lists = (
                shown.take(np.flatnonzero(places(shown.query) < K)),
                np.full((len(queries), K), -1),
            )
            lists[shown.query, places(shown.query)] = shown.item
            found.metrics |= _list_metrics(f"source.{TRENDING}.", self.returning, lists)
        pooled = self.returning.outcomes(offered.pool(funnel.model.quotas))
        reached = np.isin(np.arange(len(self.returning.row)), pooled)
        found.metrics["pool_recall"] = estimates.mean(reached, self.returning.query, len(queries))

    def predictions(self, model: Model, found: Evaluation) -> None:
        ranker, log = model.ranker, self.log
        if not ranker.heads.objectives or not len(self.rows):
            return
        examples = Examples(ranker, model.facts.shape.priors, log, self.rows, model.own)
        found.labels, found.predictions = examples.labels, ranker.heads.values(examples.logits())
        with torch.no_grad():
            shared = examples.forward(np.arange(len(self.rows))[:: len(self.rows) // 4096 + 1])[1]
            found.expert_use = ranker.experts.gates(shared).mean(2).numpy()
        people, user = np.unique(log.user[self.rows], return_inverse=True)
        start, end = log.by_user.before(people, np.full(len(people), self.start))
        slices = {
            "": np.ones(len(user), bool),
            "new_users.": (end == start).all(axis=1)[user],
            "new_videos.": self.items.first_seen[log.item[self.rows]] == FOREVER,
        }
        for k, (name, objective) in enumerate(ranker.heads.objectives.items()):
            for prefix, rows in slices.items():
                rows = rows & np.isfinite(found.labels[:, k])
                label, prediction = found.labels[rows, k], found.predictions[rows, k]
                asked = (label, prediction, user[rows], len(people))
                if objective.kind == "binary":
                    measures = {
                        "nce": estimates.normalised_cross_entropy(*asked),
                        "auc": estimates.auc(*asked),
                    }
                else:
                    measures = {"rmse": estimates.rmse(*asked)}
                if not prefix:
                    measures["calibration"] = estimates.ratio(prediction, label, *asked[2:])
                    if objective.kind == "binary":
                        measures["user_auc"] = estimates.user_auc(*asked)
                found.metrics |= {f"{prefix}{name}.{m}": value for m, value in measures.items()}


def _list_metrics(prefix: str, requests: replay.Replay, lists: Array) -> dict[str, Estimate]:
    count, discount = len(requests), 1 / np.log2(np.arange(K) + 2)
    hits = lists[requests.query] == requests.item[:, None]  # [watches, K]
    wanted = np.bincount(requests.query, minlength=count)
    judged = np.flatnonzero(wanted)
    best = np.minimum(wanted[judged], K)
    ndcg = np.bincount(requests.query, hits @ discount, count)[judged] / discount.cumsum()[best - 1]
    recall = np.bincount(requests.query, hits.any(axis=1), count)[judged] / best
    return {
        f"{prefix}ndcg_at_{K}": estimates.mean(ndcg, judged, count),
        f"{prefix}recall_at_{K}": estimates.mean(recall, judged, count),
    }

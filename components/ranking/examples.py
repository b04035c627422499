"""Logged impressions as the ranker's examples, with features as they stood at each page."""

import copy
from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from torch import Tensor

from watchnext.components.ranking.objectives import labels
from watchnext.components.ranking.position import MISSING, POSITIONS
from watchnext.components.ranking.ranker import Ranker, Shape
from watchnext.components.training import loop
from watchnext.components.training.quantiles import SAMPLE, Quantiles
from watchnext.core import columns as c
from watchnext.core.settings.models import TrainingSettings
from watchnext.features import definitions
from watchnext.features.attributes import Features
from watchnext.features.definitions import PairFeature, Priors
from watchnext.features.excerpt import Excerpt, only_engaged
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.state import Items, Queries

CHUNK = 50_000
DAMPING = 3.0
MAX_DEVICES = 16


def row_features(
    queries: Queries, items: Items, priors: Priors, own: Sequence[PairFeature] = ()
) -> tuple[Features, ...]:
    """Query, item and pair features, where query i asks about item i."""
    pairs = definitions.pair_features(
        queries, items.catalog, np.arange(len(items)), items.index, own
    )
    return (
        definitions.query_features(queries, priors),
        definitions.item_features(items, priors),
        pairs,
    )


def survey(log: Log, rows: Array, own: Sequence[PairFeature]) -> tuple[Shape, tuple[Features, ...]]:
    """A model's shape, and the sample of features on which to fit its quantiles."""
    sample, priors = loop.sample(rows, SAMPLE), log.priors(int(log.time[rows[-1]]) + 1)
    queries = log.queries_at(sample)
    features = row_features(queries, log.items(log.item[sample], queries.time), priors, own)
    devices, counts = np.unique(queries.device.flat()[0], return_counts=True)
    query, item, pair = map(Quantiles.informative, features)
    shape = Shape(
        priors=dict(priors),
        # Time since the user's last event cannot reorder a list, and it throws calibration off
        # whenever features are older than the request.
        query_features=[name for name in query if not name.endswith("_recency")],
        item_features=item,
        pair_features=pair,
        user_numbers=Quantiles.informative(queries.numbers),
        embedding_width=log.catalog.embedding.shape[1],
        devices=[queries.device.ids.names[d] for d in devices[np.argsort(-counts)[:MAX_DEVICES]]],
        positions=bool((positions(log, sample) != MISSING).any()),
        impressions=len(rows),
        users=len(np.unique(log.user[rows])),
        items=len(np.unique(log.item[rows])),
    )
    return shape, features


def positions(log: Log, rows: Array) -> Array:
    if c.POSITION not in log.rows.columns:
        return np.full(len(rows), MISSING)
    logged = log.rows[c.POSITION].gather(rows).fill_null(MISSING).cast(pl.Int64)
    return logged.to_numpy().clip(MISSING, POSITIONS)


class Examples:
    """Example i is `rows[i]` of the log."""

    def __init__(
        self, ranker: Ranker, priors: Priors, log: Log, rows: Array, own: Sequence[PairFeature] = ()
    ) -> None:
        self.ranker, self.rows, self.user = ranker, rows, log.user[rows]
        self.log: Log | Excerpt = log
        self.labels, self.position = (
            labels(log, rows, ranker.heads.objectives),
            positions(log, rows),
        )
        quantiles = (ranker.query_quantiles, ranker.item_quantiles, ranker.pair_quantiles)
        self.dense = [torch.empty(len(rows), len(q.names), dtype=torch.float16) for q in quantiles]
        self.device = np.empty(len(rows), np.int64)
        parts = []
        for first in range(0, max(len(rows), 1), CHUNK):
            chunk = slice(first, first + CHUNK)
            queries = log.queries_at(rows[chunk])
            items = log.items(log.item[rows[chunk]], queries.time)
            features = row_features(queries, items, priors, own)
            for dense, normalise, values in zip(self.dense, quantiles, features, strict=True):
                dense[chunk] = normalise(values)
            self.device[chunk] = ranker.position.device_rows(queries.device)
            parts.append(items.lists_only())
        self.items = Items.join(parts)

    def forward(self, batch: Array, positioned: bool = True) -> tuple[Tensor, Tensor]:
        ranker, index = self.ranker, torch.from_numpy(batch)
        queries, items = self.log.queries_at(self.rows[batch]), self.items.take(batch)
        query, item, pair = (d.index_select(0, index).to(ranker.matches) for d in self.dense)
        position = self.position[batch] if positioned else None
        sides = ranker.query_side(queries, query), ranker.item_side(items, item)
        return ranker.forward(*sides, pair, self.device[batch], position, (queries, items))

    def losses(self, batch: Array) -> loop.Losses:
        ranker, (logits, shared) = self.ranker, self.forward(batch)
        each = ranker.heads.losses(logits, ranker.item.tensor(self.labels[batch]))
        losses = dict(zip(ranker.heads.objectives, each.unbind(), strict=True))
        if ranker.adversary is not None and ranker.training:
            losses["position"] = ranker.adversary(shared, ranker.item.tensor(self.position[batch]))
        return losses

    @torch.no_grad()
    def logits(self, batch: Array | None = None, positioned: bool = True) -> Tensor:
        batch = np.arange(len(self.rows)) if batch is None else batch
        chunks = np.array_split(batch, len(batch) // 4096 + 1)
        return torch.cat([self.forward(chunk, positioned)[0] for chunk in chunks])

    def task(self, train: Array, settings: TrainingSettings, batch_size: int) -> loop.Task:
        rates = settings.embedding_rate, DAMPING
        parting = loop.Parting(self.user.take, lambda batch: self._only(batch).losses)
        return loop.Task(
            "ranker", self.ranker, lambda: train, self.losses, batch_size, *rates, parting=parting
        )

    def _only(self, batch: Array) -> "Examples":
        """For a worker on another machine."""
        assert isinstance(self.log, Log)
        part = copy.copy(self)
        part.log, part.rows = Excerpt.of(self.log, self.rows[batch]), np.arange(len(batch))
        part.items = only_engaged(self.items.take(batch))
        part.dense = [dense[torch.from_numpy(batch)] for dense in self.dense]
        for name in ("user", "labels", "position", "device"):
            setattr(part, name, getattr(self, name)[batch])
        return part

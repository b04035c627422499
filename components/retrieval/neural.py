"""The candidate network as a source: its training examples and its FAISS index."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from watchnext.components.cluster import training as cluster
from watchnext.components.retrieval.index import RECALL_DEPTH, VectorIndex, recall_of
from watchnext.components.retrieval.network import CandidateNetwork, sampled_softmax
from watchnext.components.retrieval.source import Nominate, Source
from watchnext.components.training import loop
from watchnext.core.settings import Settings
from watchnext.features.definitions import example_age
from watchnext.features.excerpt import Excerpt
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.state import Items, Queries

EMBEDDING_RATE, DAMPING = 0.15, 0.1
MAX_EXAMPLES = 1_500_000
VALIDATION_EXAMPLES = 10_000
PROBES = 300


class Neural(Source):
    epochs: Tensor
    matches = {"network": 0.15}

    def __init__(self, settings: Settings, numbers: Sequence[str], embedding_width: int) -> None:
        super().__init__()
        self.settings = settings
        self.network = CandidateNetwork(settings.retrieval.network, numbers, embedding_width)
        self.index = VectorIndex(settings.retrieval.exact_below)
        self.register_buffer("epochs", torch.tensor(0))

    def fit(self, log: Log, span: Array, new: int, validation: Array | None = None) -> loop.Fit:
        """Trains on the last `new` rows of `span`, mixed with as many of the earlier ones.

        With `validation` it finds the number of passes, which later fits then use.
        """
        network, own, training = (
            self.network,
            self.settings.retrieval.network,
            self.settings.training,
        )
        watches = span[log.watched[span]][-MAX_EXAMPLES:]
        fresh = watches[watches > span[-1] - new]
        older, checks = watches[: len(watches) - len(fresh)], None
        if not len(fresh):
            return loop.Fit()
        if validation is not None:
            network.demographics.fit(log.queries_at(loop.sample(watches, 50_000)).numbers)
            checks = loop.sample(validation[log.watched[validation]], VALIDATION_EXAMPLES)
        end = int(log.time[span[-1]])
        oldest = max(float(example_age(log.time[watches[0]], end)), 1.0)
        # Anything that has been shown can be a negative, so unwatched videos sink too.
        shown = np.bincount(log.item[span], minlength=len(log.catalog.ids)) > 0
        chance = np.bincount(log.item[watches], minlength=len(shown)) ** 0.75 + 0.3 * shown
        cumulative = np.cumsum(chance / chance.sum())
        log_q = np.log(np.maximum(chance, 0.3) / chance.sum() * own.negatives).astype(np.float32)
        tensor = network.item.tensor

        def examples() -> Array:
            rows = np.append(fresh, loop.sample(older, len(fresh)))
            return rows[loop.capped(log.user[rows], own.examples_per_user)]

        def losses(log: Log | Excerpt, rows: Array) -> loop.Losses:
            drawn = np.searchsorted(cumulative[:-1], torch.rand(own.negatives).numpy(), "right")
            item = np.append(log.item[rows], drawn)
            time = np.append(log.page_time[rows], np.full(len(drawn), end))
            age = example_age(log.time[rows], end) / oldest
            users = network.user_vectors(log.queries_at(rows), age)
            vectors = network.item_vectors(log.catalog, item, log.catalog.rows(item, time))
            corrections = tensor(log_q[log.item[rows]]), tensor(log_q[drawn])
            hit = tensor(log.item[rows][:, None] == drawn)
            targets, negatives = torch.split(vectors, [len(rows), len(drawn)])
            return {"next_watch": sampled_softmax(users, targets, negatives, corrections, hit)}

        size = min(loop.batch_size_for(len(watches), training) * 2, 1024)
        parting = loop.Parting(log.user.take, lambda rows: partial(losses, Excerpt.of(log, rows)))
        task = loop.Task(
            "network",
            network,
            examples,
            partial(losses, log),
            size,
            EMBEDDING_RATE,
            DAMPING,
            parting=parting,
        )
        epochs = own.epochs if validation is not None else max(int(self.epochs), 1)
        with loop.on_device(network, training):
            result = cluster.fit(task, epochs, training.learning_rate, checks)
        self.epochs = torch.tensor(result.epochs)
        return result

    def learn(self, log: Log, until: int) -> None:
        items, rows = log.snapshot(until), log.between(0, until)
        probes = self._users(log.queries_at(loop.sample(rows[-50_000:], PROBES)))
        self.index.build(log.catalog.ids.keys, self._items(items, items.index), probes)

    def bind(self, items: Items, trending: Array) -> Nominate:
        search = self.index.bind(items.catalog.ids, lambda new: self._items(items, new))
        return lambda queries, depth: search(self._users(queries), depth)

    def recall(self, items: Items, queries: Queries) -> float:
        """What the index finds against exact search over the network's own vectors."""
        found = self.bind(items, items.clock)(queries, np.full(len(queries), RECALL_DEPTH))
        results = found.item.reshape(len(queries), RECALL_DEPTH)
        return recall_of(results, self._items(items, items.index), self._users(queries))

    @torch.no_grad()
    def _users(self, queries: Queries) -> Array:
        return self.network.user_vectors(queries).numpy()

    @torch.no_grad()
    def _items(self, items: Items, index: Array) -> Array:
        return self.network.item_vectors(items.catalog, index, items.row[index]).numpy()

"""Taste as low-rank lifts: what users who met the same videos, or share traits, go on to watch."""

import numpy as np
from scipy import sparse

from watchnext.components.retrieval.index import VectorIndex
from watchnext.components.retrieval.lift import Lift, factorise
from watchnext.components.retrieval.source import Nominate, Nominations, Source
from watchnext.components.retrieval.spread import seeds
from watchnext.components.retrieval.watches import most_active, recency
from watchnext.components.training.embedding import IdTable
from watchnext.core.settings.models import RetrievalSettings
from watchnext.features.ids import Array, Lists, entries
from watchnext.features.log import Log
from watchnext.features.signals import IMPRESSION, LIKED, WATCH
from watchnext.features.state import Items, Queries

RANK, TRAIT_RANK = 32, 16
# Rarer videos, topics and traits have too few events for any lift.
VIDEOS, TOPICS, TRAITS = 50_000, 500, 5_000
# A fit's cost follows the pairs of one user's events. To keep within this many it takes fewer of
# each user's latest events, and then only the latest users.
PAIRS, EVENTS = 25_000_000, (200, 140, 100, 70, 50)
# The evidence at which a lift counts half, for videos, topics and traits.
VIDEO_PRIOR, TOPIC_PRIOR, TRAIT_PRIOR = 0.025, 0.3, 12.0
FADE = 0.85
# Under 1, because the trending source already nominates what is merely popular.
POPULARITY = 0.7


class Factors(Source):
    """A video's vector ends in its log popularity, so that the nearest are the likeliest."""

    matches = {
        "shown": 0.5,
        "watched": 0.3,
        "topics": 0.4,
        "liked": 0.4,
        "lately": 0.3,
        "traits": 0.5,
    }

    def __init__(self, settings: RetrievalSettings) -> None:
        super().__init__()
        self.vocabulary = min(settings.vocabulary, VIDEOS)
        self.index = VectorIndex(settings.exact_below)
        self.met = IdTable(2 * RANK, 0.0)  # as itself, then through its topics
        self.liked, self.trait = IdTable(RANK, 0.0), IdTable(TRAIT_RANK, 0.0)

    def learn(self, log: Log, until: int) -> None:
        (users, most), catalog = _latest_users(log, until), log.catalog
        (shown, lately_shown), (watched, lately_watched), (liked, lately_liked) = (
            _events(log, users, until, kind, most) for kind in (IMPRESSION, WATCH, LIKED)
        )
        # What a user was shown says nearly as much about them as what they watched of it.
        share = 0.5 if shown.nnz else 1.0
        met, targets = (
            share * (shown + watched),
            share * (lately_shown + lately_watched + lately_liked),
        )
        top = most_active(catalog.ids, targets.sum(axis=0), self.vocabulary)
        met, liked, targets = met[:, top], liked[:, top], targets[:, top]
        topics = _matrix(catalog.tags.take(catalog.rows(top, np.full(len(top), until))))
        common = most_active(catalog.tags.ids, met.sum(axis=0) @ topics, TOPICS)
        topics = _per_row(topics[:, common], 0.001)
        asking = log.queries(users, np.full(len(users), until))
        traits = _matrix(asking.traits)
        common = most_active(asking.traits.ids, traits.sum(axis=0), TRAITS)
        lifts = [
            Lift(_per_row(met), targets, VIDEO_PRIOR),
            Lift(_per_row(met) @ topics, targets, TOPIC_PRIOR),
            Lift(_per_row(liked), targets, VIDEO_PRIOR),
        ]
        focus = np.sqrt(targets.sum(axis=0) + 1)
        (by_met, by_topic, by_liked), videos = factorise(lifts, focus, RANK)
        keys = catalog.ids.keys[top]
        self.met.assign(keys, np.hstack([by_met, topics @ by_topic]))
        self.liked.assign(keys, by_liked)
        self.trait.adopt(keys[:0])
        if len(common):
            # Traits' lifts are small and many, so a shared basis would leave them out.
            lift = Lift(traits[:, common], targets, TRAIT_PRIOR)
            (by_trait,), for_traits = factorise([lift], focus, TRAIT_RANK)
            self.trait.assign(asking.traits.ids.keys[common], by_trait)
            videos = np.hstack([videos, for_traits])
        popularity = np.log(lately_watched.sum(axis=0)[top] + 0.3)
        probes = self._tastes(asking.take(slice(0, None, len(users) // 300 + 1)))[0]
        self.index.build(keys, np.column_stack([videos, popularity]).astype("f4"), probes)

    def bind(self, items: Items, trending: Array) -> Nominate:
        search = self.index.bind(items.catalog.ids)

        def nominate(queries: Queries, depth: Array) -> Nominations:
            whole, parts = self._tastes(queries)
            return search(whole, depth, parts)

        return nominate

    def _tastes(self, queries: Queries) -> tuple[Array, Array]:
        """The vector to search with, and its parts, [queries, matches, width]."""
        shown, watched, liked = (queries.recent(kind) for kind in (IMPRESSION, WATCH, LIKED))
        fading = seeds(queries, FADE)
        lately = Lists(watched.ids, fading.item, fading.start, fading.end)
        by_shown, by_watched = _added(self.met, shown), _added(self.met, watched)
        traits = TRAIT_RANK if self.trait.weight.numel() else 0
        parts = np.zeros((len(queries), len(self.matches), RANK + traits + 1), np.float32)
        parts[:, 0, :RANK] = by_shown[:, :RANK]
        parts[:, 1:3, :RANK] = by_watched.reshape(-1, 2, RANK)
        parts[:, 2, :RANK] += by_shown[:, RANK:]
        parts[:, 3, :RANK] = _added(self.liked, liked)
        parts[:, 4, :RANK] = self.met.sums(lately, fading.strength)[:, :RANK] / 2
        parts[:, 5, RANK:-1] = self.trait.sums(queries.traits)[:, :traits]
        whole = np.array(list(self.matches.values()), np.float32) @ parts
        whole[:, -1] = whole.any(axis=1) * POPULARITY
        return whole, parts


def _added(table: IdTable, lists: Lists) -> Array:
    """Lifts from one user's events are far from independent, so they add up by the root."""
    return np.asarray(table.sums(lists) / np.sqrt(lists.lengths + 1)[:, None])


def _latest_users(log: Log, until: int) -> tuple[Array, int]:
    """The users to learn from, and how many events of each."""
    rows = log.between(0, until)
    latest = np.full(len(log.users.ids), -1)
    latest[log.user[rows]] = rows
    users = np.argsort(-latest)[: np.count_nonzero(latest >= 0)].astype(np.int32)
    counts = np.bincount(log.user[rows], minlength=len(latest))[users]
    for most in EVENTS:
        events = np.minimum(counts, most)
        if (within := np.cumsum(events * (events + 20)) <= PAIRS).all():  # 20 for topics and traits
            break
    return users[within], most


def _events(log: Log, users: Array, until: int, kind: str, most: int) -> list[sparse.csr_array]:
    """[users, videos]: whether they met in this way, and the same weighted by how lately."""
    history = log.by_user
    lists = history.lists(kind, *history.before(users, np.full(len(users), until))).latest(most)
    time = history.time[entries(lists.start, lists.end)[0]]
    return [_matrix(lists), _matrix(lists, recency(log, time, until))]


def _matrix(lists: Lists, weight: Array | None = None) -> sparse.csr_array:
    values, owner = lists.flat()
    weight = np.ones(len(values), np.float32) if weight is None else weight
    matrix = sparse.csr_array((weight, (owner, values)), (len(lists), len(lists.ids)))
    matrix.data = np.minimum(matrix.data, 1)
    return matrix


def _per_row(matrix: sparse.csr_array, padding: float = 5.0) -> sparse.csr_array:
    """Each row as shares of its total, so that a heavy user counts once for each target."""
    return sparse.diags_array(1 / (matrix.sum(axis=1) + np.float32(padding))) @ matrix

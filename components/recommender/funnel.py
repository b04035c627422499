"""The one request path: sources, filters, features, ranker, score. It works on whole batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from watchnext.components.ranking.ranker import Side
from watchnext.components.ranking.relevance import log_popularity, situations, source_features
from watchnext.components.recommender.model import TRENDING, Model
from watchnext.components.recommender.own_rules import unhidden
from watchnext.components.recommender.rules import Ranking, Rules
from watchnext.components.retrieval.pool import DEPTH, Pool, Shortlists, places
from watchnext.components.retrieval.popular import trending_scores
from watchnext.components.retrieval.source import Nominations
from watchnext.core.settings.pins import pinned_rules
from watchnext.core.settings.serving import RuleSettings
from watchnext.features import definitions
from watchnext.features.clock import FOREVER
from watchnext.features.ids import Array, Lists
from watchnext.features.state import Items, Queries

# Sources look this much further down, at most, to make up for what the filters will remove.
EXTRA_DEPTH = 1_000
# Enough queries to spread the cost of a call, and few enough to stay in the processor's cache.
BATCH = 24
FRESH = "fresh"


@dataclass(frozen=True)
class Scored:
    pool: Pool
    predictions: Array  # [pairs, objectives], per impression
    terms: Array  # [pairs, objectives + 1]: the logs of the score's factors, relevance last
    score: Array

    def take(self, pairs: Array | slice) -> "Scored":
        return Scored(
            self.pool.take(pairs), self.predictions[pairs], self.terms[pairs], self.score[pairs]
        )

    def top(self, k: int) -> "Scored":
        """Each query's `k` best pairs, best first."""
        order = np.lexsort((-self.score, self.pool.query))
        return self.take(order[places(self.pool.query[order]) < k])

    def first(self, k: int) -> "Scored":
        """Each query's first `k` pairs, in the order that they have."""
        return self.take(np.flatnonzero(places(self.pool.query) < k))


class Funnel:
    """A model bound to a snapshot of the items. Whatever it caches can be rebuilt from the two."""

    def __init__(self, model: Model, items: Items, rules: RuleSettings | None = None) -> None:
        self.model, self.items = model, items
        self.rules = Rules.of(
            pinned_rules(rules or model.settings.serving.rules, model.facts.pins), model.settings
        )
        self.trending = trending_scores(items, model.facts.half_life)
        self._sources = [source.bind(items, self.trending) for source in model.sources.values()]
        self._weights = np.array(list(model.weights.values()), np.float32)
        self._dense, self._popularity = self._encode(items)
        with torch.no_grad():
            empty = model.ranker.item_side(items.take(slice(0)), self._dense[:0])
        # Filled on first use, so that binding a large catalogue costs neither time nor memory.
        hidden, *vectors = (
            t.new_empty(len(items), t.shape[1]) for t in (empty.hidden, *empty.vectors)
        )
        self._side = Side(hidden, vectors)
        self._ready = np.zeros(len(items), bool)

    def recommend(self, queries: Queries, k: int) -> Scored:
        """Each user's list of `k`, under the rules."""
        return self.ranked(queries, k).first(k)

    def ranked(
        self,
        queries: Queries,
        k: int,
        excluded: Sequence[Lists] = (),
        allowed: Array | None = None,
        done: Callable[[str], None] = lambda stage: None,
    ) -> Scored:
        """Every candidate, with the first `k` in their final order. `done` hears of each stage."""
        blocked = [*(rule(queries) for rule in self.rules.filters), *excluded]
        pool = self.showable(queries, k, blocked, allowed)
        done("candidates")
        scored = self.score(queries, pool)
        done("ranker")
        best = np.lexsort((-scored.score, pool.query))
        pairs = pool.query[best], pool.item[best], scored.score[best]
        order, score = self.rules.rerank(Ranking(queries, self.items, k, *pairs))
        done("rules")
        return replace(scored.take(best[order]), score=score)

    @torch.no_grad()
    def update(self, index: Array, items: Items) -> None:
        """From now on the ranker sees these rows of the snapshot as `items` has them."""
        items = replace(items, traffic=self.items.traffic[index])
        rows, (dense, popularity) = index.astype(np.int64), self._encode(items)
        self._dense[rows], self._popularity[rows] = dense, popularity
        self._keep(rows, self.model.ranker.item_side(items, dense))

    @torch.no_grad()
    def prepare(self, count: int) -> None:
        """Fills the ranker's cache for the most trending videos."""
        best = np.argsort(-self.trending)[:count]
        for first in range(0, len(best), 10 * EXTRA_DEPTH):
            self._item_side(best[first : first + 10 * EXTRA_DEPTH])

    def announce(self, uploads: Array) -> None:
        """Puts videos that came after the snapshot at the head of the fresh source."""
        if FRESH not in self.model.sources or not len(uploads):
            return
        source = list(self.model.sources).index(FRESH)
        old = self._sources[source](self.items.take(slice(0)), uploads[:0])  # type: ignore[arg-type]
        kept = np.flatnonzero(~np.isin(old.item[: 10 * EXTRA_DEPTH], uploads))
        item = np.append(uploads, old.item[kept])
        strength = np.append(np.ones(len(uploads), np.float32), old.strength[kept])
        self._sources[source] = lambda queries, _: Nominations.shared(item, strength, len(queries))

    def showable(
        self, queries: Queries, k: int, blocked: Sequence[Lists], allowed: Array | None
    ) -> Pool:
        """The `candidates` that no plug-in hides."""
        search = partial(self.candidates, allowed=allowed)
        return unhidden(self.rules.hiders, search, self.items, queries, k, blocked)

    def candidates(
        self, queries: Queries, k: int, blocked: Sequence[Lists], allowed: Array | None = None
    ) -> Pool:
        """At least `k` for each query, if that many are available, `allowed` and not `blocked`."""
        quotas = self.model.quotas.copy()
        trending = list(self.model.sources).index(TRENDING)
        quotas[trending] = max(quotas[trending], k)
        return self.shortlists(queries, blocked, allowed, int(quotas.max())).pool(quotas)

    def shortlists(
        self,
        queries: Queries,
        blocked: Sequence[Lists],
        allowed: Array | None = None,
        depth: int = 0,
    ) -> Shortlists:
        blocked, depth = [*blocked, queries.context_item], max(depth, DEPTH)
        wanted = DEPTH + np.minimum(sum(lists.lengths for lists in blocked), EXTRA_DEPTH)
        wanted = np.maximum(wanted, self.model.quotas.max())
        open_from = self.items.open_from
        if allowed is not None:
            open_from = np.where(allowed, open_from, FOREVER)
        nominations = [nominate(queries, wanted) for nominate in self._sources]
        return Shortlists.admit(nominations, blocked, open_from, queries.time, depth)

    def locate(self, queries: Queries, query: Array, item: Array) -> Pool:
        """Given pairs as a pool, with the ranks that the sources give them."""
        return self.shortlists(queries, [queries.watched]).locate(query, item)

    @torch.no_grad()
    def score(self, queries: Queries, pool: Pool, items: Items | None = None) -> Scored:
        """`items`, with a row for each pair, replaces the snapshot when pairs are in its past."""
        ranker, heads = self.model.ranker, self.model.ranker.heads
        asked, item_dense, pair, inputs, situation = self._features(queries, pool, items)
        relevance = self.model.relevance(inputs, situation[pool.query])
        values = np.empty((len(pool), 0), np.float32)
        if heads.objectives:
            side = (
                self._item_side(pool.item) if items is None else ranker.item_side(items, item_dense)
            )
            lists = None
            if ranker.attends:
                lists = (
                    queries.take(pool.query),
                    self.items.take(pool.item) if items is None else items,
                )
            query = ranker.query_side(queries, asked).take(pool.query)
            device = ranker.position.device_rows(queries.device)[pool.query]
            values = heads.values(ranker(query, side, pair, device, None, lists)[0])
        terms = np.column_stack([heads.log_terms(values), relevance.numpy()])
        score = np.exp((terms @ self._weights).astype(np.float64))
        return Scored(pool, heads.per_impression(values), terms, score)

    def relevance_inputs(self, queries: Queries, pool: Pool) -> tuple[Tensor, ...]:
        """The pairs' inputs, and the queries' situations."""
        return self._features(queries, pool, None)[-2:]

    def _features(self, queries: Queries, pool: Pool, items: Items | None) -> tuple[Tensor, ...]:
        ranker, priors = self.model.ranker, self.model.facts.shape.priors
        asked = definitions.query_features(queries, priors)
        pair = ranker.pair_quantiles(
            definitions.pair_features(
                queries, self.items.catalog, pool.query, pool.item, self.model.own
            )
        )
        if items is None:
            index = torch.from_numpy(pool.item)
            dense, popularity = (t.index_select(0, index) for t in (self._dense, self._popularity))
        else:
            dense, popularity = self._encode(items)
        inputs = torch.cat([dense, pair, popularity, source_features(pool, self.model.quotas)], 1)
        return ranker.query_quantiles(asked), dense, pair, inputs, situations(queries, asked)

    def _encode(self, items: Items) -> tuple[Tensor, Tensor]:
        features = definitions.item_features(items, self.model.facts.shape.priors)
        return self.model.ranker.item_quantiles(features), log_popularity(features)

    def _item_side(self, item: Array) -> Side:
        if not self._ready[item].all():
            new = np.unique(item[~self._ready[item]]).astype(np.int64)
            self._keep(new, self.model.ranker.item_side(self.items.take(new), self._dense[new]))
        return self._side.take(item)

    def _keep(self, rows: Array, side: Side) -> None:
        self._side.hidden[rows], self._ready[rows] = side.hidden, True
        for kept, vector in zip(self._side.vectors, side.vectors, strict=True):
            kept[rows] = vector

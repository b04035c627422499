"""Recommend, rank and similar: from asks, through the funnel, to answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from watchnext.components.experiments.assignment import bucket
from watchnext.components.recommender.answers import Answer, UnknownItemError
from watchnext.components.recommender.asks import Ask, ListAsk, RankAsk, SimilarAsk
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.exploration import Exploration
from watchnext.components.recommender.funnel import FRESH, Scored
from watchnext.components.recommender.rules import WINDOW
from watchnext.components.recommender.similar import similar_items
from watchnext.components.recommender.users import Asker
from watchnext.features.attributes import Features
from watchnext.features.clock import HOUR
from watchnext.features.ids import Array, Lists
from watchnext.features.rows import Context


@dataclass(frozen=True)
class Calls:
    """Use it while holding the binding's lock."""

    binding: Binding
    exploration: Exploration | None
    done: Callable[[str], None]

    def answer(self, asks: Sequence[Ask], askers: Sequence[Asker]) -> list[Answer]:
        if isinstance(first := asks[0], RankAsk):
            return [self.rank(first, askers[0])]
        if isinstance(first, SimilarAsk):
            return [self.similar(first, askers[0])]
        return self.recommend([ask for ask in asks if isinstance(ask, ListAsk)], askers)

    def recommend(self, asks: Sequence[ListAsk], askers: Sequence[Asker]) -> list[Answer]:
        binding, k = self.binding, asks[0].k
        queries = binding.queries([x.row for x in askers], [x.context for x in askers])
        names = [
            [*(ask.exclude or ()), *(asker.watched_later if binding.rules.hide_watched else ())]
            for ask, asker in zip(asks, askers, strict=True)
        ]
        excluded = [Lists.of(names, binding.ids)] if any(names) else []
        allowed = binding.allowed(asks[0].filter)
        self.done("features")
        ranked = binding.funnel.ranked(queries, k, excluded, allowed, self.done)
        bounds = np.searchsorted(ranked.pool.query, np.arange(len(asks) + 1)).tolist()
        return [
            self._explored(ranked.take(slice(start, end)), k, asker.context)
            for asker, start, end in zip(askers, bounds, bounds[1:], strict=False)
        ]

    def rank(self, ask: RankAsk, asker: Asker) -> Answer:
        names, funnel = list(dict.fromkeys(ask.item_ids)), self.binding.funnel
        queries = self.binding.queries([asker.row], [asker.context])
        index = self.binding.ids.index(names)
        item = index[index >= 0]
        item = item[funnel.items.catalog.open_from[item] <= asker.context.time]
        self.done("features")
        pool = funnel.locate(queries, np.zeros(len(item), np.int64), item)
        self.done("candidates")
        if each := {n: v for n, v in (ask.context or {}).items() if isinstance(v, list)}:
            # With values of its own, each video is scored as a request of its own.
            given = self.binding.ids.index(ask.item_ids)
            order = np.argsort(given, kind="stable")
            places = order[np.searchsorted(given[order], item)]
            numbers = Features(tuple(each), np.array([*each.values()], np.float32).T[places])
            queries = queries.take(pool.query)
            shared = [] if queries.context_numbers is None else [queries.context_numbers]
            queries = replace(queries, context_numbers=Features.join(*shared, numbers))
            scored = funnel.score(queries, replace(pool, query=np.arange(len(item))))
            scored = replace(scored, pool=pool).top(len(item))
        else:
            scored = funnel.score(queries, pool).top(len(item))
        self.done("ranker")
        unknown = [names[place] for place in np.flatnonzero(index < 0)]
        score = np.append(scored.score, np.zeros(len(unknown)))
        answer = self._listed(scored, score=score, given=True)
        answer.item_ids += unknown
        return answer

    def similar(self, ask: SimilarAsk, asker: Asker) -> Answer:
        binding = self.binding
        if binding.ids.index([ask.item_id])[0] < 0:
            raise UnknownItemError(f"item_id: the catalogue has no video {ask.item_id!r}.")
        row = {"watched_item_ids": [ask.item_id], "watched_at": [0]}
        context = replace(asker.context, user_id=None, context_item_id=ask.item_id)
        query, excluded = (
            binding.queries([row], [context]),
            Lists.of([ask.exclude or ()], binding.ids),
        )
        allowed = binding.allowed(ask.filter)
        self.done("features")
        pool, score = similar_items(binding.funnel, query, ask.k, [excluded], allowed)
        self.done("candidates")
        nothing = np.empty((len(pool), 0), np.float32)
        return self._listed(Scored(pool, nothing, nothing, score), objectives=[])

    def _explored(self, ranked: Scored, k: int, context: Context) -> Answer:
        top = ranked.take(slice(k))
        if self.exploration is None:
            return self._listed(top)
        # A user who reloads gets the same draw, from any worker.
        salt = f"{context.time // HOUR}:{top.pool.item.sum()}"
        seed = bucket(salt, context.user_id or str(context.time))
        shown, chance, how = self.exploration.choose(seed, len(top.pool), self._fresh(ranked, k))
        # Places keep their scores, so that a client that sorts by score changes nothing.
        listed = ranked.take(shown) if how else top
        return self._listed(listed, score=top.score.copy(), probability=chance, explored=how)

    def _fresh(self, ranked: Scored, k: int) -> Array:
        """The places below the list of new videos whose channels are not at its end already."""
        quotas, item = self.binding.quotas, ranked.pool.item
        if FRESH not in quotas:
            return item[:0]
        rank = ranked.pool.rank[k:, list(quotas).index(FRESH)]
        fresh: Array = k + np.flatnonzero((rank > 0) & (rank <= quotas[FRESH]))
        channels = self.binding.funnel.items.catalog.channels
        above = channels.take(item[max(k - WINDOW, 0) : k - 1]).flat()[0]
        channel, owner = channels.take(item[fresh]).flat()
        free = np.ones(len(fresh), bool)
        free[owner[(channel[:, None] == above).any(axis=1)]] = False
        return fresh[free]

    def _listed(self, scored: Scored, **extra: Any) -> Answer:
        # Copies, or the served log's queue would keep every candidate's row alive.
        detail = {
            "quotas": self.binding.quotas,
            "objectives": list(self.binding.funnel.model.settings.objectives),
            "score": scored.score.copy(),
            "ranks": scored.pool.rank.astype(np.int16),
            "predictions": scored.predictions.copy(),
        }
        names = self.binding.ids.names
        return Answer([names[item] for item in scored.pool.item.tolist()], detail | extra)

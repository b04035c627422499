"""Follows one video through a request, to the stage that kept it off the list."""

from dataclasses import dataclass

import numpy as np
import torch

from watchnext.components.recommender import rules
from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.asks import RecommendAsk
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.own_rules import OwnRule
from watchnext.components.retrieval.pool import DEPTH, Pool
from watchnext.features.clock import FOREVER, to_datetime
from watchnext.features.ids import Lists
from watchnext.features.state import Queries


@dataclass(frozen=True)
class Fate:
    stage: str
    reason: str


_WATCHED = Fate("Already watched", "serving.rules.hide_watched leaves it out.")
_FILTERED: dict[rules.Filter, Fate] = {
    rules.watched: _WATCHED,
    rules.disliked: Fate("Disliked", "The user has dismissed it or rated it low."),
}


def trace(model: Recommender, user_id: str, item_id: str, k: int, now: int) -> Fate:
    """For a plain request for `k` videos, with no exploration."""
    binding = model.binding
    asker = model.users.asker(RecommendAsk(user_id=user_id), binding, now)
    with binding.lock, torch.inference_mode():
        binding.withdraw()
        funnel, item = binding.funnel, int(binding.ids.index([item_id])[0])
        if item < 0:
            return Fate("Unknown", "The catalogue has no video with this id.")
        if (opens := int(funnel.items.open_from[item])) > asker.context.time:
            return _closed(opens)
        queries = binding.queries([asker.row], [asker.context])
        blocked = [rule(queries) for rule in funnel.rules.filters]
        for rule, videos in zip(funnel.rules.filters, blocked, strict=True):
            if item in videos.flat()[0]:
                return _FILTERED[rule]
        if binding.rules.hide_watched and asker.watched_later:
            if item_id in asker.watched_later:
                return _WATCHED
            blocked.append(Lists.of([asker.watched_later], binding.ids))
        pair = funnel.shortlists(queries, blocked).locate(np.zeros(1, "i8"), np.full(1, item, "i4"))
        for hider in funnel.rules.hiders:
            if np.nan_to_num(hider.values(queries, funnel.items, pair.query, pair.item))[0]:
                return Fate("Hidden by a rule", f"{hider.part} hides it.")
        pool = funnel.showable(queries, k, blocked, None)
        return (
            _ranked(funnel, queries, pool, item, k) if item in pool.item else _missed(funnel, pair)
        )


def _closed(opens: int) -> Fate:
    if opens >= FOREVER:
        return Fate("Unavailable", "It is marked unavailable, or has left the catalogue.")
    return Fate("Not yet published", f"It opens at {to_datetime(opens):%Y-%m-%d %H:%M} UTC.")


def _missed(funnel: Funnel, pair: Pool) -> Fate:
    sources = zip(funnel.model.sources, pair.rank[0], funnel.model.quotas, strict=True)
    near = [
        f"{name} has it at {rank:.0f}, and gives {quota}" for name, rank, quota in sources if rank
    ]
    found = "; ".join(near) or f"none has it in its first {DEPTH}"
    return Fate("Not nominated", f"No source passed it to the ranker: {found}.")


def _ranked(funnel: Funnel, queries: Queries, pool: Pool, item: int, k: int) -> Fate:
    best = funnel.score(queries, pool).top(len(pool))
    ranking = rules.Ranking(queries, funnel.items, k, best.pool.query, best.pool.item, best.score)
    rank = place = ranking.item.tolist().index(item) + 1
    score, culprit = float(best.score[rank - 1]), None
    scored = f"Its score of {score:.3g} is number {rank} of {len(pool)} candidates"
    for reranker in funnel.rules.rerankers:
        ranking, before = ranking.reordered(reranker(ranking)), place
        place = ranking.item.tolist().index(item) + 1
        culprit = reranker if before <= k < place else culprit
    if place <= k:
        moved = ", before the rules" if place != rank else ""
        return Fate(f"Shown at place {place}", f"{scored}{moved}.")
    if culprit:
        return Fate("Moved down by a rule", f"{scored}, but {_why(culprit)}.")
    return Fate(f"Ranked {rank}", f"{scored}, and the list has {k} places.")


def _why(reranker: rules.Reranker) -> str:
    if isinstance(reranker, OwnRule):
        return f"the plug-in {reranker.part.name} put others above it"
    if not isinstance(reranker, rules.Variety):
        return "the user has just been shown it (serving.rules.repeat_after_minutes)"
    if reranker.grouping == "channels":
        return f"its channel already has {reranker.cap} places (serving.rules.per_channel)"
    return "videos above it are on the same topic (serving.rules.topic_discount)"

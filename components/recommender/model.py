"""Both stages and the score weights: everything that training learns."""

import numpy as np
from pydantic import BaseModel
from torch import nn

from watchnext.components.plugins.learnt import own_features, own_sources
from watchnext.components.ranking.ranker import Ranker, Shape
from watchnext.components.ranking.relevance import Relevance
from watchnext.components.retrieval.cowatch import CoWatch
from watchnext.components.retrieval.factors import Factors
from watchnext.components.retrieval.neural import Neural
from watchnext.components.retrieval.popular import DEFAULT_HALF_LIFE, Fresh, Kin, Trending
from watchnext.components.retrieval.source import Source
from watchnext.components.training.embedding import IdTable
from watchnext.core.settings import Settings
from watchnext.core.settings.pins import Pin
from watchnext.features.ids import Array

RELEVANCE = "relevance"
TRENDING = "trending"


class Facts(BaseModel):
    """The part of a model that is not arrays."""

    shape: Shape
    seen_until: int = 0
    """No event from this time on has been trained or tuned on."""
    seen_rows: int = 0
    span: int = 0
    """The impressions of the last full retrain. Ids absent from that many are retired."""
    half_life: str = DEFAULT_HALF_LIFE
    weights: dict[str, float] = {}
    """Fitted exponents of the final score."""
    pins: dict[str, Pin] = {}
    """The weights and rules in which it departs from `watchnext.yaml`."""


class Model(nn.Module):
    def __init__(self, settings: Settings, facts: Facts) -> None:
        super().__init__()
        self.settings, self.facts = settings, facts
        retrieval, shape = settings.retrieval, facts.shape
        known: dict[str, Source] = {
            "network": Neural(settings, shape.user_numbers, shape.embedding_width),
            TRENDING: Trending(),
            "cowatch": CoWatch(retrieval.vocabulary),
            "factors": Factors(retrieval),
            "topic": Kin("tags", groups=6, videos=150),
            "channel": Kin("channels", groups=20, videos=15),
            "fresh": Fresh(),
        }
        wanted: dict[str, int] = {name: size for name, size in retrieval.sources.items() if size}
        self.sources = {n: s for n, s in known.items() if n in wanted or n == TRENDING}
        self.retrieval = nn.ModuleDict(self.sources)
        for name, source in own_sources(settings).items():
            self.sources[name], wanted[name] = source, source.part.size
        self.quotas: Array = np.array([wanted.get(name, 0) for name in self.sources])
        self.own = own_features(settings)
        self.ranker = Ranker(settings, shape)
        matches = [start for source in self.sources.values() for start in source.matches.values()]
        self.relevance = Relevance(shape, len(self.sources), matches)
        self.eval()

    @property
    def neural(self) -> Neural | None:
        found = self.sources.get("network")
        return found if isinstance(found, Neural) else None

    @property
    def weights(self) -> dict[str, float]:
        """The exponent of each objective and of relevance. Those that the user set win."""
        chosen = {name: objective.weight for name, objective in self.settings.objectives.items()}
        chosen[RELEVANCE] = self.settings.ranker.relevance_weight
        return {n: self.facts.weights.get(n, 1.0) if w is None else w for n, w in chosen.items()}


def parameter_count(module: nn.Module) -> int:
    tables = [part.weight for part in module.modules() if isinstance(part, IdTable)]
    return sum(tensor.numel() for tensor in (*module.parameters(), *tables))

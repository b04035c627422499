"""Features, candidate sources, the ranker, training and gates."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from watchnext.core import columns as c
from watchnext.core.settings.data import Name
from watchnext.core.settings.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]
SourceName = Literal["network", "trending", "cowatch", "factors", "topic", "channel", "fresh"]
QUOTAS: dict[SourceName, int] = {
    "network": 70,
    "trending": 80,
    "cowatch": 60,
    "factors": 60,
    "topic": 30,
    "channel": 20,
    "fresh": 10,
}


class FeatureSettings(Section):
    history_length: PositiveInt = 100
    """How many of a user's latest events of each kind the features see."""
    engaged_users: PositiveInt = 64
    """How many of a video's engaged users are kept, spread evenly over its life."""
    context: dict[Name, Literal["categorical", "numeric"]] = {}
    """Columns of the events that are known when a list is asked for, as in {price: numeric}."""

    @property
    def context_columns(self) -> dict[str, str]:
        """The lake's name for each."""
        endings = {"categorical": c.CATEGORY, "numeric": c.NUMBER}
        return {name: name + endings[kind] for name, kind in self.context.items()}


class NetworkSettings(Section):
    width: PositiveInt = 48
    """The size of user and video vectors."""
    layers: list[PositiveInt] = [128]
    """The ReLU tower under the user vector, widest first. Empty makes it linear."""
    inputs: list[Literal["searches", "context", "demographics", "example_age", "content"]] = [
        "searches",
        "context",
        "demographics",
        "example_age",
        "content",
    ]
    """Feature groups beside the watch history."""
    encoder: Literal["mean", "attention"] = "mean"
    """How watches become one vector. Attention knows their order and how long ago each was."""
    watches: PositiveInt = 50
    """How many of the latest watches are pooled."""
    examples_per_user: PositiveInt = 300
    """The most examples that one user gives in an epoch."""
    negatives: PositiveInt = 512
    """Sampled videos in each step's softmax."""
    epochs: PositiveInt = 12
    """The most passes. Training stops sooner when validation loss stops falling."""


class RetrievalSettings(Section):
    sources: dict[SourceName, NonNegativeInt] = QUOTAS
    """How many videos each source nominates. 0 turns a source off."""
    network: NetworkSettings = NetworkSettings()
    exact_below: PositiveInt = 20_000
    """Catalogues under this size are searched exactly, larger ones approximately."""
    vocabulary: PositiveInt = 200_000
    """How many of the most active ids in each id space get an embedding, in both stages."""

    @field_validator("sources")
    @classmethod
    def _others_keep_their_default(cls, given: dict[SourceName, int]) -> dict[SourceName, int]:
        return QUOTAS | given


class RankerSettings(Section):
    formulation: Literal["item", "user", "hybrid"] = "hybrid"
    """Learn video embeddings, user embeddings, or both."""
    pooling: Literal["sum", "attention"] = "sum"
    """How a list of ids becomes one vector."""
    list_length: PositiveInt = 32
    """How many ids of each list are pooled."""
    cut: Literal["sample", "cluster", "retrieve"] = "sample"
    """How a video's list of users is cut to that length."""
    hash_size: PositiveInt | None = None
    """Rows in the hashed user table. Left out, eight for each user at the last full retrain."""
    width: PositiveInt | None = None
    """The size of id embeddings. Left out, it grows with the log of the vocabulary."""
    architecture: Literal["mmoe", "shared_bottom"] = "mmoe"
    shared: list[PositiveInt] = [64]
    """ReLU layers under the experts."""
    experts: PositiveInt = 4
    expert: list[PositiveInt] = [32]
    """ReLU layers of each expert, or of the shared bottom."""
    tower: list[PositiveInt] = [16]
    """ReLU layers of each objective's tower."""
    gate_dropout: Share = 0.1
    position: Literal["tower", "input", "adversarial", "none"] = "tower"
    """How position bias is handled."""
    position_dropout: Share = 0.1
    powers: bool = True
    """Feed each quantile as x, its square and its root."""
    watch_time_weights: bool = True
    """Weight positives by watch time. Off, the head learns only whether there was any."""
    primary: str | None = None
    """The objective that fitted score weights maximise. Left out, satisfied watching."""
    floor_slack: Share = 0.15
    """How much less satisfying than what users chose for themselves a fitted list may be."""
    relevance_weight: float | None = None
    """The exponent of the watched-or-retrieved head in the final score. Left out, it is fitted."""
    epochs: PositiveInt = 8
    """The most passes. Training stops sooner when validation loss stops falling."""


class TrainingSettings(Section):
    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    """Left out, it follows the size of the log."""
    learning_rate: PositiveFloat = 0.003
    """Adam's rate for dense layers."""
    embedding_rate: PositiveFloat = 0.04
    """Adagrad's rate for the ranker's embedding rows."""
    warm_start: bool = True
    """Continue from the champion when its settings and data allow."""
    device: str | None = None
    """A torch device. Left out, a GPU when there is one."""


class GateSettings(Section):
    confidence: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    """The level of every interval."""
    list_margin: NonNegativeFloat = 0.2
    """The loss of the champion's NDCG to rule out. A clear loss of half of it is rejected."""
    prediction_margin: NonNegativeFloat = 0.03
    """The share by which AUC may fall, or loss rise, against the champion."""
    calibration: PositiveFloat = 0.25
    """How far a predicted total may stray from the actual one, as a share."""
    min_users: PositiveInt = 30
    """With fewer returning users in the gate window, the champion stays."""
    min_coverage: NonNegativeFloat = 0.3
    """Distinct recommended videos, as a share of the champion's."""
    min_index_recall: NonNegativeFloat = 0.95
    """FAISS results against exact search."""
    max_expert_share: PositiveFloat = 0.98
    """The most weight that the tasks together may put on one expert."""
    max_latency_ms: PositiveFloat = 250
    """The median time of one recommendation."""

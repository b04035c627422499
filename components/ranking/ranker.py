"""The multi-task ranker, item-centric, user-centric (Zhao et al., 2023) or both.

The first layer is a sum of the query's, the item's and the pair's shares, so that serving works
out the first once a request and the second once a video.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from watchnext.components.ranking.mmoe import MixtureOfExperts
from watchnext.components.ranking.objectives import Heads
from watchnext.components.ranking.position import MISSING, Adversary, ShallowTower
from watchnext.components.training.content import Content
from watchnext.components.training.embedding import IdTable, dropped
from watchnext.components.training.quantiles import Quantiles, with_powers
from watchnext.core.settings import Settings
from watchnext.features.ids import Array, Lists
from watchnext.features.signals import LIKED, WATCH
from watchnext.features.state import ENGAGED_KINDS, Items, Queries

SPREAD, BIAS_GAIN = 0.02, 5.0
# Requests may leave out their context, and new videos have no id embedding.
CONTEXT_DROPOUT, ID_DROPOUT = 0.05, 0.4
# Which of the query's vectors (watched, liked, context item, user) meet which of the item's
# (itself, its watchers, its likers).
_LEFT, _RIGHT = [0, 1, 2, 3, 3, 3], [0, 0, 0, 0, 1, 2]


class Shape(BaseModel):
    """What the log settles about a model, at its last full retrain."""

    priors: dict[str, tuple[float, float]]
    query_features: list[str]
    item_features: list[str]
    pair_features: list[str]
    user_numbers: list[str]
    embedding_width: int
    devices: list[str]
    positions: bool
    impressions: int
    users: int
    items: int


@dataclass(frozen=True)
class Side:
    """All that the ranker needs of a batch of queries, or of items."""

    hidden: Tensor  # [rows, first layer]
    vectors: Sequence[Tensor]  # each [rows, width]

    def take(self, rows: Array) -> "Side":
        index = torch.from_numpy(rows).to(self.hidden.device)
        hidden, *vectors = (part.index_select(0, index) for part in (self.hidden, *self.vectors))
        return Side(hidden, vectors)


class Share(nn.Module):
    """A part of the first layer. Its two inputs stay apart, since features need no gradient."""

    def __init__(self, features: int, vectors: int, outputs: Sequence[int]) -> None:
        super().__init__()
        bound = (features + vectors) ** -0.5
        weight = torch.empty(features + vectors + 1, sum(outputs)).uniform_(-bound, bound)
        weight[:, outputs[0] :] = 0
        self.features, self.vectors, self.bias = (
            nn.Parameter(part.clone()) for part in torch.split(weight, [features, vectors, 1])
        )

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        return torch.addmm(torch.addmm(self.bias, features, self.features), vectors, self.vectors)


class Ranker(nn.Module):
    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__()
        own = self.settings = settings.ranker
        objectives = settings.objectives
        width = own.width or 8 * math.ceil(math.log2(max(shape.items, shape.users, 2)) / 8)
        self.item, self.cluster = IdTable(width, SPREAD), IdTable(width, SPREAD)
        hashed = own.hash_size or min(8 * shape.users, 2**22)
        self.user = IdTable(width, SPREAD, 0 if own.formulation == "item" else hashed)
        self.content = Content(width, SPREAD, shape.embedding_width)
        # The context and the user's traits also reach the logits directly. A rare surface can
        # differ by several logits, which is further than its embedding gets through the layers.
        self.trait_bias = IdTable(max(len(objectives), 1), 0.0)
        self.query_quantiles = Quantiles(shape.query_features)
        self.item_quantiles = Quantiles(shape.item_features)
        self.pair_quantiles = Quantiles(shape.pair_features)

        tasks, per = max(len(objectives), 1), 3 if own.powers else 1
        deep = bool(own.shared or own.expert or own.tower)
        sizes = own.shared or [64]
        self.activation = nn.ReLU() if deep else nn.Identity()
        # The first layer has one more output for each objective, which goes straight to its logit.
        self.outputs = [sizes[0], tasks]
        self.query_layer = Share(per * len(shape.query_features), 6 * width, self.outputs)
        self.item_layer = Share(per * len(shape.item_features), 3 * width, self.outputs)
        self.pair_layer = Share(per * len(shape.pair_features), 6 * width, self.outputs)
        self.shared = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        experts = own.experts if own.architecture == "mmoe" and own.expert else 1
        self.experts = MixtureOfExperts(
            sizes[-1], tasks, experts, own.expert, own.tower, own.gate_dropout
        )
        # Inner products reach the logits directly: layers are slow to find them.
        sign = torch.tensor([-1.0 if o.negative else 1.0 for o in objectives.values()] or [1.0])
        # The more events a user has, the faster embeddings can be let learn from them.
        trust = float(np.clip(np.log2(shape.impressions / shape.users / 8), 1, 3))
        self.matches = nn.Parameter(trust * sign.repeat(len(_LEFT), 1))
        self.heads = Heads(objectives, own.watch_time_weights)

        self.treatment = own.position if shape.positions else "none"
        self.position = ShallowTower(
            shape.devices, sizes[0] if self.treatment == "input" else tasks
        )
        self.adversary = Adversary(sizes[-1]) if self.treatment == "adversarial" else None
        biased = [
            o.role == "engagement" and o.observed == "impression" for o in objectives.values()
        ]
        self.biased: Tensor
        self.register_buffer("biased", torch.tensor(biased or [False]).float(), persistent=False)

    def adopt(self, vocabularies: dict[str, Array]) -> None:
        self.content.adopt(vocabularies)
        self.trait_bias.adopt(vocabularies["trait"])
        if self.settings.formulation != "user":
            self.item.adopt(vocabularies["item"])

    @contextmanager
    def without_ids(self) -> Iterator[None]:
        """Leaves out the tables in which one user, video or channel can be memorised."""
        tables = (self.item, self.user, self.cluster, self.content.channel)
        for table in tables:
            table.resting = True
        try:
            yield
        finally:
            for table in tables:
                table.resting = False

    def query_side(self, queries: Queries, dense: Tensor) -> Side:
        context = dropped(queries.context, CONTEXT_DROPOUT) if self.training else queries.context
        vectors = [self.item(lists) for lists in (*self._videos(queries), queries.context_item)]
        vectors.append(self.user(queries.user))
        traits = [self.content.trait(queries.traits), self.content.trait(context)]
        hidden = self.query_layer(self._expand(dense), torch.cat(vectors + traits, dim=1))
        bias = BIAS_GAIN * (self.trait_bias(context) + self.trait_bias(queries.traits))
        return Side(hidden + F.pad(bias, (self.outputs[0], 0)), vectors)

    def item_side(self, items: Items, dense: Tensor) -> Side:
        ids = Lists.single(items.catalog.ids, items.index)
        itself = self.item(dropped(ids, ID_DROPOUT) if self.training else ids)
        vectors = [itself + self.content(items.catalog, items.row)]
        vectors += [self._audience_table(lists) for lists in self._audiences(items)]
        return Side(self.item_layer(self._expand(dense), torch.cat(vectors, dim=1)), vectors)

    @property
    def attends(self) -> bool:
        """Whether pooling depends on the pair, and so needs the lists themselves."""
        return self.settings.pooling == "attention" or self.settings.cut == "retrieve"

    def forward(
        self,
        query: Side,
        item: Side,
        dense: Tensor,
        device: Array,
        position: Array | None = None,
        lists: tuple[Queries, Items] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Logits, [pairs, objectives], and the shared layer. Every input has a row per pair."""
        left, right = list(query.vectors), list(item.vectors)
        if lists is not None and self.attends:
            self._attend(left, right, *lists)
        products = torch.stack([left[a] * right[b] for a, b in zip(_LEFT, _RIGHT, strict=True)], 1)
        shared = self.pair_layer(self._expand(dense), products.flatten(1))
        shared, direct = (shared + query.hidden + item.hidden).split(self.outputs, dim=1)
        if self.treatment == "input":
            # There is no missing token here: every video is served as if it came first.
            shared = shared + self._bias(
                device, np.ones_like(device) if position is None else position
            )
        shared = self.activation(shared)
        for layer in self.shared:
            shared = layer(shared).relu_()
        logits = self.experts(shared) + direct + products.sum(2) @ self.matches
        if self.treatment != "tower":
            return logits, shared
        position = np.full_like(device, MISSING) if position is None else position
        if self.training:
            hidden = torch.rand(len(position)).numpy() < self.settings.position_dropout
            position = np.where(hidden, MISSING, position)
            # These rows teach only the missing token. They would teach the rest of the model
            # the very bias that the tower is there to remove.
            frozen = self.item.tensor(hidden)[:, None] & (self.biased > 0)
            logits = torch.where(frozen, logits.detach(), logits)
        return logits + self._bias(device, position) * self.biased, shared

    def _bias(self, device: Array, position: Array) -> Tensor:
        bias: Tensor = self.position(self.item.tensor(position), self.item.tensor(device))
        return bias

    def _expand(self, dense: Tensor) -> Tensor:
        return with_powers(dense) if self.settings.powers else dense - 0.5

    @property
    def _audience_table(self) -> IdTable:
        return self.cluster if self.settings.cut == "cluster" else self.user

    def _videos(self, queries: Queries) -> list[Lists]:
        return [queries.recent(kind).latest(self.settings.list_length) for kind in (WATCH, LIKED)]

    def _audiences(self, items: Items) -> list[Lists]:
        lists = [items.engaged(kind) for kind in ENGAGED_KINDS]
        if self.settings.cut == "sample":
            return [users.sample(self.settings.list_length) for users in lists]
        return lists

    def _attend(
        self, left: list[Tensor], right: list[Tensor], queries: Queries, items: Items
    ) -> None:
        own, softmax = self.settings, self.settings.pooling == "attention"
        if softmax:
            for k, videos in enumerate(self._videos(queries)):
                left[k] = self.item.attend(videos, right[0], softmax, own.list_length)
        keep = items.engaged_users if own.cut == "cluster" else own.list_length
        for k, users in enumerate(self._audiences(items), start=1):
            right[k] = self._audience_table.attend(users, left[3], softmax, keep)

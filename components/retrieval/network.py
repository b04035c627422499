"""The candidate network of Covington, Adams and Sargin (2016)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from watchnext.components.training.content import Content
from watchnext.components.training.embedding import IdTable, dropped
from watchnext.components.training.quantiles import Quantiles, with_powers
from watchnext.core.settings.models import NetworkSettings
from watchnext.features.attributes import Catalog
from watchnext.features.clock import SECOND
from watchnext.features.ids import Array, Lists, entries
from watchnext.features.signals import WATCH
from watchnext.features.state import Queries

SPREAD = 0.03
LATEST = 3
GAPS, BIAS_GAIN = 22, 5.0
# Requests may leave out their context, and new videos have no id embedding.
CONTEXT_DROPOUT, ID_DROPOUT = 0.2, 0.05


class Attention(nn.Module):
    """The latest watches attend to all earlier ones, with a bias for order and for time gap.

    Each example's history ends before its target, so this is causal with no mask.
    """

    def __init__(self, width: int, watches: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.by_order, self.by_gap = (
            nn.Parameter(torch.zeros(watches)),
            nn.Parameter(torch.zeros(GAPS)),
        )

    def forward(self, table: IdTable, queries: Queries, watches: Lists, latest: Tensor) -> Tensor:
        at, owner = entries(watches.start, watches.end)
        seconds = (queries.time[owner] - queries.history.time[at]) / SECOND
        gap = np.minimum(np.log2(1 + seconds / 30).astype(np.int64), GAPS - 1)
        order = table.tensor(watches.end[owner] - 1 - at)
        bias = self.by_order.index_select(0, order) + self.by_gap.index_select(0, table.tensor(gap))
        return table.attend(watches, self.query(latest), True, len(self.by_order), BIAS_GAIN * bias)


class CandidateNetwork(nn.Module):
    def __init__(
        self, settings: NetworkSettings, numbers: Sequence[str], embedding_width: int
    ) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        self.item, self.search = IdTable(width, SPREAD), IdTable(width, SPREAD)
        self.attention = (
            Attention(width, settings.watches) if settings.encoder == "attention" else None
        )
        self.content = Content(width, SPREAD, embedding_width)
        self.demographics = Quantiles(numbers if "demographics" in settings.inputs else ())
        groups = {"searches": width, "context": 2 * width, "example_age": 3}
        groups["demographics"] = width + len(numbers)
        sizes = [2 * width + sum(groups.get(name, 0) for name in set(settings.inputs))]
        layers: list[nn.Module] = []
        for size in settings.layers:
            layers += [nn.Linear(sizes[-1], size), nn.ReLU()]
            sizes.append(size)
        self.tower = nn.Sequential(*layers, nn.Linear(sizes[-1], width))

    def adopt(self, vocabularies: dict[str, Array]) -> None:
        self.item.adopt(vocabularies["item"])
        self.search.adopt(vocabularies["search"])
        self.content.adopt(vocabularies)

    def user_vectors(self, queries: Queries, example_age: Array | None = None) -> Tensor:
        """[queries, width]. `example_age` is in [0, 1], and zero when left out."""
        inputs, watches = self.settings.inputs, queries.recent(WATCH)
        watches, latest = watches.latest(self.settings.watches), self.item(watches.latest(LATEST))
        taste = (
            self.item(watches)
            if self.attention is None
            else self.attention(self.item, queries, watches, latest)
        )
        parts = [taste, latest]
        if "searches" in inputs:
            parts.append(self.search(queries.searches))
        if "context" in inputs:
            context = (
                dropped(queries.context, CONTEXT_DROPOUT) if self.training else queries.context
            )
            parts += [self.content.trait(context), self.item(queries.context_item)]
        if "demographics" in inputs:
            parts += [self.content.trait(queries.traits), self.demographics(queries.numbers) - 0.5]
        if "example_age" in inputs:
            age = np.zeros(len(queries)) if example_age is None else example_age
            parts.append(with_powers(self.item.tensor(age.astype(np.float32))[:, None]))
        # Adding the history back lets co-watch structure form before the tower has learnt it.
        vectors: Tensor = self.tower(torch.cat(parts, dim=1)) + taste
        return vectors

    def item_vectors(self, catalog: Catalog, item: Array, row: Array) -> Tensor:
        ids = Lists.single(catalog.ids, item)
        if "content" not in self.settings.inputs:
            vectors: Tensor = self.item(ids)
        else:
            vectors = self.item(dropped(ids, ID_DROPOUT) if self.training else ids)
            vectors = vectors + self.content(catalog, row)
        return vectors


def sampled_softmax(
    users: Tensor, targets: Tensor, negatives: Tensor, log_q: tuple[Tensor, Tensor], hit: Tensor
) -> Tensor:
    """`log_q` is the log sampling chance of targets and negatives; `hit` marks where they agree."""
    positive = (users * targets).sum(1) - log_q[0]  # [batch]
    negative = torch.addmm(-log_q[1], users, negatives.T).masked_fill_(
        hit, -1e4
    )  # [batch, sampled]
    logits = torch.cat([positive[:, None], negative], dim=1)
    return nn.functional.cross_entropy(logits, hit.new_zeros(len(logits), dtype=torch.int64))

"""A video as its channel, tags, title words, attributes and content vector describe it."""

import numpy as np
import torch
from torch import Tensor, nn

from watchnext.components.training.embedding import IdTable
from watchnext.features.attributes import Catalog
from watchnext.features.ids import Array


class Content(nn.Module):
    def __init__(self, width: int, spread: float, embedding_width: int) -> None:
        super().__init__()
        self.channel, self.tag, self.trait = (IdTable(width, spread) for _ in range(3))
        self.projection = nn.Parameter(torch.randn(embedding_width, width) * spread)

    def adopt(self, vocabularies: dict[str, Array]) -> None:
        for space in ("channel", "tag", "trait"):
            getattr(self, space).adopt(vocabularies[space])

    def forward(self, catalog: Catalog, rows: Array) -> Tensor:
        vector: Tensor = (
            self.channel(catalog.channels.take(rows))
            + self.tag(catalog.tags.take(rows))
            + self.trait(catalog.traits.take(rows))
        )
        # Vectors of another width come from another encoder, and mean nothing to this model.
        if catalog.embedding.shape[1] == len(self.projection) > 0:
            given = self.tag.tensor(np.ascontiguousarray(catalog.embedding[rows]))
            vector = vector + given @ self.projection
        return vector

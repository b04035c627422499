"""Plug-in features and sources, behind the interfaces of the built-in ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from watchnext.components.plugins import inputs
from watchnext.components.plugins.inputs import REQUEST, Pairs, Requests
from watchnext.components.plugins.parts import Part, parts_of
from watchnext.components.retrieval.source import Nominate, Nominations, Source
from watchnext.core import columns as c
from watchnext.core.errors import PluginError
from watchnext.core.settings import Settings
from watchnext.features.attributes import Catalog, Features
from watchnext.features.ids import Array
from watchnext.features.state import Items, Queries

# The histories of this many requests are unpacked at a time.
CHUNK = 4_000


@dataclass(frozen=True)
class OwnFeature:
    part: Part
    settings: Settings

    @property
    def name(self) -> str:
        return f"plugin.{self.part.name}"

    def __call__(self, queries: Queries, catalog: Catalog, query: Array, item: Array) -> Features:
        values = np.empty((len(query), 1), np.float32)
        for first in range(0, len(queries), CHUNK):
            if len(rows := np.flatnonzero((query >= first) & (query < first + CHUNK))):
                chunk = queries.take(slice(first, first + CHUNK))
                pairs = Pairs(chunk, catalog, self.settings, query[rows] - first, item[rows])
                with self.part.running():
                    found = inputs.per_pair(pairs, self.part.function(pairs))
                values[rows, 0] = found.cast(pl.Float32).to_numpy()
        values[np.isinf(values)] = np.nan
        return Features((self.name,), values)


class OwnSource(Source):
    def __init__(self, part: Part, settings: Settings) -> None:
        super().__init__()
        self.part, self.settings = part, settings

    def bind(self, items: Items, trending: Array) -> Nominate:
        catalog, known = items.catalog, items.open_from <= items.as_of
        videos = catalog.frame.select(inputs.attribute_names(catalog))[items.row].with_columns(
            catalog.ids.series.alias(c.ITEM), trending=trending
        )
        with self.part.running():
            found = self.part.function(videos.filter(known))
            if not callable(found):
                _, item, strength = _ordered(found, catalog, [])
                return lambda queries, _: Nominations.shared(item, strength, len(queries))

        def nominate(queries: Queries, depth: Array) -> Nominations:
            if not len(queries):
                return Nominations.empty(np.empty(0, np.int64))
            with self.part.running():
                lists = found(Requests(queries, catalog, self.settings))
                request, item, strength = _ordered(lists, catalog, [REQUEST])
            bounds = np.searchsorted(request, np.arange(len(queries) + 1))
            return Nominations(item, strength, bounds[:-1], bounds[1:])

        return nominate


def own_features(settings: Settings) -> tuple[OwnFeature, ...]:
    return tuple(OwnFeature(part, settings) for part in parts_of(settings, "feature"))


def own_sources(settings: Settings) -> dict[str, OwnSource]:
    return {part.name: OwnSource(part, settings) for part in parts_of(settings, "source")}


def _ordered(found: Any, catalog: Catalog, keys: list[str]) -> tuple[Array, Array, Array]:
    """Requests, items and strengths, best first. A repeat keeps its best score."""
    needed = [*keys, c.ITEM, c.SCORE]
    if not isinstance(found, pl.DataFrame) or not {*needed} <= {*found.columns}:
        raise PluginError(f"it must give a Polars DataFrame with {', '.join(needed)}.")
    found = found.select(*keys, pl.col(c.ITEM).cast(pl.String), pl.col(c.SCORE).cast(pl.Float64))
    found = found.drop_nulls().filter(pl.col(c.SCORE).is_finite())
    # The order of a join's rows is not fixed, so ties go by a hash of the id.
    found = found.sort(*keys, -pl.col(c.SCORE), pl.col(c.ITEM).hash())
    found = found.unique([*keys, c.ITEM], keep="first", maintain_order=True)
    request = found[REQUEST].cast(pl.Int64).to_numpy() if keys else np.empty(0, np.int64)
    # Only the order counts, so that the ranker is not thrown when a score's scale drifts.
    place = np.arange(len(found)) - (np.searchsorted(request, request) if keys else 0)
    strength = -np.log1p(place).astype(np.float32)
    return request, catalog.ids.index(found[c.ITEM].to_list()), strength

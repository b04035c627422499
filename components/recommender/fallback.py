"""What serves before there is a model, or any data."""

import polars as pl

from watchnext.components.data.schema import REQUIRED, event_type
from watchnext.components.data.versions import no_versions
from watchnext.components.ranking.ranker import Shape
from watchnext.components.recommender.model import TRENDING, Facts, Model
from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.features.log import Log
from watchnext.features.rows import item_rows
from watchnext.features.store import Snapshot


def trending_model() -> Model:
    """Untrained and with one source, a model keeps that source's order, and obeys the rules."""
    shape = Shape(
        priors={},
        query_features=[],
        item_features=[],
        pair_features=[],
        user_numbers=[],
        embedding_width=0,
        devices=[],
        positions=False,
        impressions=1,
        users=1,
        items=1,
    )
    sources = dict.fromkeys(Settings().retrieval.sources, 0) | {TRENDING: 100}
    settings = Settings.model_validate({"retrieval": {"sources": sources}})
    return Model(settings, Facts(shape=shape))


def empty_snapshot(settings: Settings) -> Snapshot:
    events = pl.DataFrame(schema={name: event_type(name) for name in REQUIRED["events"]})
    return Snapshot(*item_rows(Log(events, no_versions(c.ITEM), no_versions(c.USER), settings)), {})

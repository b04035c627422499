"""Each plug-in feature as an on-demand view in Feast, which runs the very same function."""

import json
import logging
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from feast import FeatureStore, Field, OnDemandFeatureView, RequestSource
from feast.types import Float32, UnixTimestamp

from watchnext.components.data.lake import Lake
from watchnext.components.plugins.learnt import own_features
from watchnext.components.plugins.parts import parts_of
from watchnext.core import columns as c
from watchnext.core.errors import PluginError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.attributes import Attributes, Catalog
from watchnext.features.clock import micros
from watchnext.features.ids import Ids
from watchnext.features.rows import USER_LISTS, Context, Layout, queries_from
from watchnext.features.signals import kinds_for
from watchnext.features.views import ITEM_VIEW, USER_VIEW

PREFIX, REFERENCE = "plugin_", "reference_time"
# Feast keeps a view's function as text, and makes it again from that wherever it is read.
_TEXT = """\
def transform(rows):
    from watchnext.components.plugins.views import computed

    return computed(rows, {recipe!r})
"""

logger = logging.getLogger(__name__)


def publish(workspace: Workspace, feast: FeatureStore) -> None:
    """A plug-in that fails keeps its earlier view: an unfinished one must not stop an ingest."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Feast calls on-demand views experimental.
            views = _views(workspace, feast)
            gone = [
                view
                for view in feast.list_on_demand_feature_views()
                if view.name.startswith(PREFIX) and view.name not in [v.name for v in views]
            ]
            feast.apply([*views], objects_to_delete=[*gone], partial=False)
    except PluginError as error:
        logger.warning("Feast's views of the plug-ins were not updated. %s", error)


def computed(rows: pd.DataFrame, recipe: str) -> pd.DataFrame:
    """Histories are Feast's, and videos are as the lake had them at each reference time."""
    told = json.loads(recipe)
    settings, lake = Settings(**told["settings"]), Lake(Workspace.open(told["root"]))
    (feature,) = (each for each in own_features(settings) if each.part.name == told["name"])
    catalog = _catalog(lake.workspace.root, lake.manifest().versions.get("items"))
    ids = {name: rows.get(name, [None] * len(rows)) for name in (c.USER, c.ITEM)}
    times = micros(pl.Series(pd.to_datetime(rows[REFERENCE], utc=True))).tolist()
    users = [
        {name: np.asarray(cell).tolist() for name, cell in row.items() if np.ndim(cell)}
        for row in rows[list(USER_LISTS)].to_dict("records")
    ]
    layout = Layout(kinds_for(settings.logged), tuple(told["user_numbers"]), 0, 0, 0)
    # Videos that only events name have an id and no attributes.
    named = [
        *ids[c.ITEM],
        *(i for row in users for n in row if n.endswith("item_ids") for i in row[n]),
    ]
    if unlisted := [
        i for i, at in zip(named, catalog.ids.index(named), strict=True) if i and at < 0
    ]:
        catalog = Catalog(Ids([*catalog.ids.names, *set(unlisted)]), lake.items())
    contexts = list(map(Context, ids[c.USER], times))
    queries = queries_from(users, contexts, catalog.ids, layout, settings.features.history_length)
    found = feature(queries, catalog, np.arange(len(rows)), catalog.ids.index(list(ids[c.ITEM])))
    return pd.DataFrame({told["name"]: found.values[:, 0]})


@lru_cache(1)
def _catalog(root: Path, stamp: str | None) -> Catalog:
    items = Lake(Workspace.open(root)).items()
    return Catalog(Ids.distinct(items[c.ITEM]), items)


def _views(workspace: Workspace, feast: FeatureStore) -> list[OnDemandFeatureView]:
    settings = workspace.settings
    reference = RequestSource(name="reference", schema=[Field(name=REFERENCE, dtype=UnixTimestamp)])
    users, items = map(feast.get_feature_view, (USER_VIEW, ITEM_VIEW))
    numbers = Attributes(Ids([]), Lake(workspace).users().clear(), c.USER).numbers.names
    views = []
    for part in parts_of(settings, "feature"):
        needed = settings.model_copy(update={"plugins": [part.plugin]})
        recipe = {
            "name": part.name,
            "root": str(workspace.root),
            "user_numbers": numbers,
            "settings": needed.model_dump(
                mode="json", include={"objectives", "features", "plugins"}
            ),
        }
        text, made = _TEXT.format(recipe=json.dumps(recipe)), dict[str, Any]()
        exec(text, made)
        views.append(
            OnDemandFeatureView(
                name=PREFIX + part.name,
                sources=[users, items[[c.CHANNEL]], reference],
                schema=[Field(name=part.name, dtype=Float32)],
                udf=made["transform"],
                udf_string=text,
                description=part.function.__doc__ or "",
                tags={"plugin": part.plugin.file, "digest": part.plugin.digest},
            )
        )
    return views

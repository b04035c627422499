"""What benchmarks/speed.py times in watchnext's own environment, a job to a process."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import platforms
from benchmarks.splits import K, validation_split
from benchmarks.study import real
from benchmarks.timing import median_seconds
from watchnext import Recommender
from watchnext.components.data.lake import Lake
from watchnext.components.ranking.examples import CHUNK, Examples
from watchnext.components.recommender.batch import recommend_users
from watchnext.components.recommender.funnel import Funnel, Scored
from watchnext.components.recommender.model import Model
from watchnext.components.recommender.refresh import load_log
from watchnext.components.retrieval.pool import places
from watchnext.components.training import fitting, loop
from watchnext.components.training.embedding import IdTable
from watchnext.components.training.quantiles import with_powers
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.vocabulary import vocabularies
from watchnext.core.workspace import Workspace
from watchnext.features import definitions
from watchnext.features.attributes import Features
from watchnext.features.ids import Lists
from watchnext.features.log import Log
from watchnext.features.signals import LIKED, WATCH
from watchnext.features.state import Items, Queries

STEPS, BATCH_USERS = 25, 1_000
KEYS = ["user_id", "item_id"]


def _padded(table: IdTable, lists: Lists) -> np.ndarray:
    values, owner = lists.flat()
    ids = np.zeros((len(lists), max(lists.lengths.max(), 1)), np.int64)
    ids[owner, places(owner)] = table.find(lists.ids.keys[values]) + 1
    return ids[:, 0] if ids.shape[1] == 1 else ids


def _for_peer(model: Model, queries: Queries, items: Items, path: Path, **arrays) -> dict:
    """Saves the same inputs as padded arrays, and gives the model's sizes."""
    ranker, own, catalog = model.ranker, model.settings.ranker, items.catalog
    content = ranker.content
    lists = {
        "watched": (ranker.item, queries.recent(WATCH).latest(own.list_length)),
        "liked": (ranker.item, queries.recent(LIKED).latest(own.list_length)),
        "context_item": (ranker.item, queries.context_item),
        "user": (ranker.user, queries.user),
        "user_traits": (content.trait, queries.traits),
        "context": (content.trait, queries.context),
        "item": (ranker.item, Lists.single(catalog.ids, items.index)),
        "channel": (content.channel, catalog.channels.take(items.row)),
        "tag": (content.tag, catalog.tags.take(items.row)),
        "trait": (content.trait, catalog.traits.take(items.row)),
        "watchers": (ranker.user, items.engaged(WATCH).sample(own.list_length)),
        "likers": (ranker.user, items.engaged(LIKED).sample(own.list_length)),
    }
    np.savez(path, **{name: _padded(*pair) for name, pair in lists.items()}, **arrays)
    return own.model_dump(include={"shared", "experts", "expert", "tower"}) | {
        "rows": {name: len(table.weight) for name, (table, _) in lists.items()},
        "width": ranker.item.width,
        "tasks": len(model.settings.objectives),
    }


def _dense(*parts: torch.Tensor) -> dict[str, np.ndarray]:
    names = ("query_dense", "item_dense", "pair_dense")
    return {
        name: with_powers(part.float()).numpy() for name, part in zip(names, parts, strict=True)
    }


def ranker(root: str, _: None) -> dict:
    workspace = Workspace.open(root)
    log, settings = load_log(workspace), workspace.settings
    model, every = fitting.new_model(log, settings, Timeline.cut(log)), log.between(0, log.end)
    model.ranker.adopt(vocabularies(log, every, settings.retrieval.vocabulary))
    size = loop.batch_size_for(len(every), settings.training)
    rows = loop.sample(every, STEPS * size)
    examples = Examples(model.ranker, model.facts.shape.priors, log, rows)
    model.ranker.heads.fit(examples.labels)
    task = examples.task(np.arange(len(rows)), settings.training, size)
    with FlopCounterMode(display=False) as counter:
        loop.fit(replace(task, examples=lambda: np.arange(size)), 1, 1e-3)
    rate = len(rows) / median_seconds(lambda: loop.fit(task, 1, 1e-3))
    square = torch.randn(1_500, 1_500)
    matrix_rate = 2 * 1_500**3 / median_seconds(lambda: square @ square)
    arrays = _dense(*examples.dense) | {"labels": (examples.labels > 0).astype(np.float32)}
    sizes = _for_peer(model, log.queries_at(rows), examples.items, Path(root, "peer.npz"), **arrays)
    return {
        "a second": rate,
        "matrix GFLOPS": matrix_rate / 1e9,
        "share of it": rate * counter.get_total_flops() / size / matrix_rate,
        "sizes": sizes | {"batch": size},
    }


def candidates(name: str, wanted: float) -> dict:
    """More passes until the lists are that good. Building the log in memory counts."""
    split, data, found = validation_split(name), real(name), {}
    data = replace(data, events=data.events.filter(pl.col("timestamp") < split.moment))
    for passes in (1, 1, 2, 3, 4, 6):  # the first loads the kernels
        started, log = time.process_time(), data.log()
        model = fitting.new_model(log, data.settings, timeline := Timeline.cut(log))
        fitting.choose_half_life(model, log, timeline)
        rows = log.between(0, log.end)
        model.neural.network.demographics.fit(log.queries_at(loop.sample(rows, 50_000)).numbers)
        model.neural.epochs = torch.tensor(passes)
        fitting.advance_sources(model, log, 0, log.end)
        seconds = time.process_time() - started
        for kind, ndcg in _first_stage(model, log, split).items() if found else ():
            if found[f"{kind}, NDCG"] < wanted:
                found |= {f"{kind}, NDCG": max(ndcg, found[f"{kind}, NDCG"])}
                found |= {f"{kind}, seconds": seconds if ndcg >= wanted else float("inf")}
        found = found or {"all sources, NDCG": 0.0, "network, NDCG": 0.0}
        if min(found["all sources, NDCG"], found["network, NDCG"]) >= wanted:
            break
    return found


def _first_stage(model: Model, log: Log, split) -> dict[str, float]:
    """NDCG of the network alone, and of all sources under the relevance head's starting weights."""
    users, funnel = pl.Series(split.users), Funnel(model, log.snapshot(log.end))
    queries = log.queries(log.users.ids.index(users), np.full(len(users), log.end))
    pool = funnel.candidates(queries, K, [queries.watched])
    inputs, situation = funnel.relevance_inputs(queries, pool)
    rank = pool.rank[:, list(model.sources).index("network")]
    scores = {
        "all sources": model.relevance(inputs, situation[pool.query]).numpy(),
        "network": -np.where(rank > 0, rank, np.inf),
    }
    tops = {kind: Scored(pool, score, score, score).top(K).pool for kind, score in scores.items()}
    return {
        kind: split.ndcg(
            pl.DataFrame(
                {
                    "user_id": users.gather(top.query),
                    "item_id": log.catalog.ids.series.gather(top.item),
                    "rank": places(top.query) + 1,
                }
            )
        )
        for kind, top in tops.items()
    }


def _point_in_time(log: Log) -> tuple[Features, ...]:
    priors, parts = log.priors(log.end), []
    for rows in np.array_split(log.between(0, log.end), len(log.time) // CHUNK + 1):
        queries = log.queries_at(rows)
        items = log.items(log.item[rows], queries.time)
        parts.append(
            (definitions.query_features(queries, priors), definitions.item_features(items, priors))
        )
    return tuple(
        Features(side[0].names, np.concatenate([part.values for part in side]))
        for side in zip(*parts, strict=True)
    )


def features(root: str, _: None) -> dict:
    """From the events in memory, so working the values out counts as well as joining them."""
    workspace = Workspace.open(root)
    lake = Lake(workspace)
    tables = lake.events(), lake.items(), lake.users(), workspace.settings
    return {"seconds": median_seconds(lambda: _point_in_time(Log(*tables)))}


def feature_files(root: str, _: None) -> dict:
    """Feast gets the values ready-made, and only one row a day for each user and video.

    Its join grows with the square of an entity's rows, so a row for each event would be far slower.
    """
    log = load_log(Workspace.open(root))
    log.rows.select(*KEYS, event_timestamp="timestamp").write_parquet(Path(root, "asked.parquet"))
    for key, values in zip(KEYS, _point_in_time(log), strict=True):
        names = [f"{key}_{number}" for number in range(len(values.names))]
        rows = log.rows.select(key, "timestamp").hstack(
            pl.DataFrame(values.values, names, orient="row")
        )
        rows.filter(
            pl.struct(key, pl.col("timestamp").dt.date()).is_first_distinct()
        ).write_parquet(Path(root, f"{key}.parquet"))
    return {}


def feast_join(root: str, _: None) -> dict:
    import pandas as pd
    from feast import Entity, FeatureStore, FeatureView, Field, FileSource, ValueType
    from feast.data_format import ParquetFormat
    from feast.types import Float32

    Path(root, "feature_store.yaml").write_text(
        "project: joined\nprovider: local\nregistry: registry.db\noffline_store: {type: duckdb}\n"
        "entity_key_serialization_version: 3\n"
    )
    store, wanted = FeatureStore(root), []
    for key in KEYS:
        path = f"{root}/{key}.parquet"
        names = list(pl.read_parquet_schema(path))[2:]
        entity = Entity(name=key, join_keys=[key], value_type=ValueType.STRING)
        source = FileSource(path=path, timestamp_field="timestamp", file_format=ParquetFormat())
        fields = [Field(name=name, dtype=Float32) for name in names]
        view = FeatureView(name=key, entities=[entity], schema=fields, source=source, online=False)
        store.apply([entity, view])
        wanted += [f"{key}:{name}" for name in names]
    asked = pd.read_parquet(Path(root, "asked.parquet"))
    seconds = median_seconds(lambda: store.get_historical_features(asked, wanted).to_arrow())
    return {"seconds": seconds, "features": len(wanted)}


def batch(root: str, _: None) -> dict:
    recommender, users = Recommender.open(root), [f"u{number}" for number in range(BATCH_USERS)]
    model, funnel = recommender.model, recommender.binding.funnel
    seconds = median_seconds(lambda: recommend_users(recommender, users, K))
    queries, priors = recommender.queries_of(users, recommender.binding), model.facts.shape.priors
    pool = funnel.candidates(queries, K, [queries.watched])
    ranker, items = model.ranker, funnel.items
    arrays = _dense(
        ranker.query_quantiles(definitions.query_features(queries, priors)),
        ranker.item_quantiles(definitions.item_features(items, priors)),
        torch.rand(1, len(ranker.pair_quantiles.names)),
    ) | {"index": model.neural.index.data.numpy()}
    sizes = _for_peer(model, queries, items, Path(root, "peer.npz"), **arrays)
    sizes |= {
        "candidates": len(pool) // len(users),
        "layers": model.settings.retrieval.network.layers,
    }
    return {"a second": len(users) / seconds, "candidates": sizes["candidates"], "sizes": sizes}


def simulate(root: str, sizes: list[int]) -> dict:
    platforms.simulated(Path(root), *sizes)
    return {}


def ingest(root: str, sizes: list[int]) -> dict:
    platforms.ingested(Path(root), *sizes)
    return {}


def train(_: str, videos: int) -> dict:
    return {"root": str(platforms.workspace_of(videos).root)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2], json.loads(sys.argv[3]))))

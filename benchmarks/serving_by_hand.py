"""The baselines of benchmarks/serving.py, each as its libraries' guides would have it.

The networks have watchnext's default sizes and random weights, which cost the same to run. There
is one candidate source, and there are no rules and no served log.
"""

import os
import time
from datetime import UTC, datetime
from pathlib import Path

import bentoml
import numpy as np

ITEM_FEATURES = ["popularity", "age", "click_rate", "like_rate", "duration", "channel"]
CANDIDATES, WIDTH, RANKER_WIDTH, HISTORY, TASKS, EXPERTS = 300, 48, 24, 50, 4, 4
QUIET = {"logging": {"access": {"enabled": False}}}


@bentoml.service(**QUIET)
class Empty:
    @bentoml.api
    async def recommend(self, user_id: str, k: int) -> dict:
        return {}


@bentoml.service(**QUIET)
class ByHand:
    def __init__(self):
        import faiss
        from feast import FeatureStore
        from torch import nn

        folder = os.environ["BY_HAND"]
        self.store, self.index = FeatureStore(folder), faiss.read_index(f"{folder}/index")
        self.videos = nn.EmbeddingBag(self.index.ntotal, WIDTH)
        self.tower = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, WIDTH))
        self.embedding = nn.Embedding(self.index.ntotal, RANKER_WIDTH)
        self.shared = nn.Sequential(nn.Linear(2 * RANKER_WIDTH + len(ITEM_FEATURES), 96), nn.ReLU())
        self.experts = [nn.Sequential(nn.Linear(96, 32), nn.ReLU()) for _ in range(EXPERTS)]
        self.gates = [nn.Sequential(nn.Linear(96, EXPERTS), nn.Softmax(1)) for _ in range(TASKS)]
        self.towers = [
            nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
            for _ in range(TASKS)
        ]

    @bentoml.api
    def recommend(self, user_id: str, k: int) -> dict:
        import torch

        user = self.store.get_online_features(["user:watched"], [{"user_id": user_id}]).to_dict()
        watched = torch.tensor([user["watched"][0] or [0]])
        with torch.inference_mode():
            found = self.index.search(self.tower(self.videos(watched)).numpy(), CANDIDATES)[1][0]
            found = found[(found >= 0) & ~np.isin(found, watched)]
            rows = self.store.get_online_features(
                [f"item:{name}" for name in ITEM_FEATURES], [{"item_id": i} for i in found.tolist()]
            ).to_dict()
            dense = torch.tensor([rows[name] for name in ITEM_FEATURES]).T
            taste = self.embedding(watched).mean(1).expand(len(found), -1)
            x = self.shared(torch.cat([taste, self.embedding(torch.from_numpy(found)), dense], 1))
            experts = torch.stack([expert(x) for expert in self.experts], 1)
            heads = zip(self.gates, self.towers, strict=True)
            predictions = [tower((gate(x)[:, :, None] * experts).sum(1)) for gate, tower in heads]
            score, best = torch.cat(predictions, 1).prod(1).topk(k)
        pairs = zip(found[best].tolist(), score.tolist(), strict=True)
        return {"items": [{"item_id": f"v{item}", "score": value} for item, value in pairs]}


def prepare(workspace, folder: Path) -> Path:
    """A Feast repository with the workspace's users and videos, and watchnext's own FAISS index."""
    import faiss
    import pandas as pd
    import polars as pl
    from feast import Entity, FeatureStore, FeatureView, Field, FileSource, PushSource, ValueType
    from feast.types import Array, Float32, Int64

    from watchnext.components.recommender.bundle import Bundle

    if (folder / "index").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "feature_store.yaml").write_text(
        "project: by_hand\nprovider: local\nregistry: registry.db\n"
        "online_store: {type: sqlite, path: online.db}\nentity_key_serialization_version: 3\n"
    )
    index = faiss.deserialize_index(
        Bundle.open(workspace.bundle("1")).model().neural.index.data.numpy()
    )
    numbers = pl.element().str.strip_prefix("v").cast(pl.Int64)
    users = pl.read_parquet(workspace.feast / "users.parquet").select(
        "user_id", watched=pl.col("watched_item_ids").list.tail(HISTORY).list.eval(numbers)
    )
    values = np.random.default_rng().random((index.ntotal, len(ITEM_FEATURES)), np.float32)
    items = pd.DataFrame(values, columns=ITEM_FEATURES).rename_axis("item_id").reset_index()
    store = FeatureStore(str(folder))
    for name, rows, key, schema in (
        ("user", users.to_pandas(), ValueType.STRING, {"watched": Array(Int64)}),
        ("item", items, ValueType.INT64, dict.fromkeys(ITEM_FEATURES, Float32)),
    ):
        rows, path = rows.assign(time=datetime.now(UTC)), str(folder / f"{name}.parquet")
        rows.to_parquet(path)
        entity = Entity(name=name, join_keys=[f"{name}_id"], value_type=key)
        source = PushSource(name=name, batch_source=FileSource(path=path, timestamp_field="time"))
        fields = [Field(name=field, dtype=kind) for field, kind in schema.items()]
        store.apply(
            [entity, FeatureView(name=name, entities=[entity], schema=fields, source=source)]
        )
        store.push(name, rows)
    faiss.write_index(index, str(folder / "index"))
    return folder


def pushes_a_second(folder: Path, count: int = 400) -> float:
    """In process and with the new row given, so it pays for neither HTTP nor a read."""
    import pandas as pd
    from feast import FeatureStore

    store = FeatureStore(str(folder))
    started = time.perf_counter()
    for number in range(count):
        row = {"user_id": f"pushed{number}", "watched": [*range(20)], "time": datetime.now(UTC)}
        store.push("user", pd.DataFrame([row]))
    return count / (time.perf_counter() - started)

"""Each peer's recommender, behind one shape: a generator that yields after every epoch."""

import logging
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

import pandas as pd
import polars as pl
import torch
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from pytorch_lightning import seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.dataset.context import get_context
from rectools.models import (
    EASEModel,
    HSTUModel,
    ImplicitALSWrapperModel,
    ImplicitItemKNNWrapperModel,
    SASRecModel,
)
from rectools.models.base import ModelBase
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models.matching import YoutubeDNN
from torch_rechub.trainers import MatchTrainer

Recommend = Callable[[list[str], int], pl.DataFrame]
"""From users and a length, to `user_id, item_id, rank`. It may leave users out."""

SEED = 0
WIDTH = 64
NEGATIVES = 100
EASE_ITEMS = 3000

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


def popularity(events: pl.DataFrame, moment: datetime, days: int | None) -> Iterator[Recommend]:
    recent = pl.col("timestamp") >= moment - timedelta(days) if days else pl.lit(True)
    order = (
        events.with_columns(recent=recent)
        .group_by("item_id")
        .agg(pl.col("recent").sum(), pl.len())
        .sort("recent", "len", "item_id", descending=True)
        .select("item_id", rank=pl.int_range(1, pl.len() + 1))
    )
    yield lambda users, k: pl.DataFrame({"user_id": users}).join(order.head(k), how="cross")


def ease(events: pl.DataFrame, moment: datetime, regularization: float) -> Iterator[Recommend]:
    """Over the most frequent items, since its cost is cubic in their number."""
    counts = events["item_id"].value_counts().sort("count", "item_id", descending=True)
    frequent = events.join(counts.head(EASE_ITEMS), "item_id", "semi", maintain_order="left")
    yield _fitted(EASEModel(regularization), frequent, moment)


def als(
    events: pl.DataFrame, moment: datetime, factors: int, regularization: float, alpha: float
) -> Iterator[Recommend]:
    model = AlternatingLeastSquares(
        factors, regularization, alpha, num_threads=1, random_state=SEED
    )
    yield _fitted(ImplicitALSWrapperModel(model), events, moment)


def item_knn(
    events: pl.DataFrame, moment: datetime, weighting: str, neighbours: int
) -> Iterator[Recommend]:
    kind = {"cosine": CosineRecommender, "tfidf": TFIDFRecommender, "bm25": BM25Recommender}
    model = kind[weighting](K=neighbours, num_threads=1)
    yield _fitted(ImplicitItemKNNWrapperModel(model), events, moment)


def sasrec(events: pl.DataFrame, moment: datetime) -> Iterator[Recommend]:
    return _transformer(SASRecModel, events, moment, temperature=1)


def hstu(events: pl.DataFrame, moment: datetime) -> Iterator[Recommend]:
    # HSTU scores by cosine, which a softmax cannot sharpen without a low temperature.
    return _transformer(HSTUModel, events, moment, temperature=0.1)


def youtube_dnn(events: pl.DataFrame, moment: datetime) -> Iterator[Recommend]:
    """Predicts each watch from the mean of those before it, against sampled negatives."""
    torch.manual_seed(SEED)
    items = events["item_id"].unique().sort()
    size, length = len(items) + 1, min(_history_length(events), 50)
    coded = events.with_columns(item=pl.col("item_id").rank("dense").cast(pl.Int64))
    earlier = [
        pl.col("item").shift(back).over("user_id").fill_null(0).alias(str(back))
        for back in range(length + 1)
    ]
    windows = coded.select("user_id", *earlier)  # the watch itself, then those before it
    examples = torch.tensor(windows.filter(pl.col("1") > 0).drop("user_id").to_numpy())
    latest = windows.group_by("user_id", maintain_order=True).last()

    model = YoutubeDNN(
        [SequenceFeature("history", size, WIDTH, "mean", shared_with="item", padding_idx=0)],
        [SparseFeature("item", size, WIDTH, initializer=RandomNormal(0, 0.01))],
        [SequenceFeature("negatives", size, WIDTH, "concat", shared_with="item")],
        {"dims": [2 * WIDTH, WIDTH], "dropout": 0.1, "activation": "prelu"},
        temperature=0.1,
    )
    trainer = MatchTrainer(model, mode=2, optimizer_params={"lr": 2e-3, "weight_decay": 1e-6})

    def batches() -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        for rows in examples[torch.randperm(len(examples))].tensor_split(len(examples) // 512):
            negatives = torch.randint(1, size, (len(rows), NEGATIVES))
            inputs = {"item": rows[:, 0], "history": rows[:, 1:], "negatives": negatives}
            yield inputs, torch.zeros(len(rows))

    @torch.no_grad()
    def recommend(users: list[str], k: int) -> pl.DataFrame:
        known = latest.filter(pl.col("user_id").is_in(users))
        history = torch.tensor(known.drop("user_id").to_numpy())[:, :-1]
        model.eval()
        model.mode = "user"
        queries = model({"history": history})
        model.mode = "item"
        best = (queries @ model({"item": torch.arange(1, size)}).T).topk(k).indices
        model.mode = None
        slots = known.select("user_id").join(pl.DataFrame({"rank": range(1, k + 1)}), how="cross")
        return slots.with_columns(item_id=items.gather(best.flatten().numpy()))

    while True:
        trainer.train_one_epoch(batches())
        yield recommend


def _history_length(events: pl.DataFrame) -> int:
    """Long enough for 19 users in 20, up to RecTools' default of 100."""
    counts = events["user_id"].value_counts()["count"]
    return int(min(counts.quantile(0.95) or 1, 100))


class _SkipPadding(TransformerLightningModule):
    """RecTools' softmax loss, without scoring the padding that it then ignores.

    The loss is the same and an epoch is quicker, so the peer trains further within its budget.
    """

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        backbone, real = self.torch_model, batch["y"] != 0
        items = backbone.item_model.get_all_embeddings()
        sessions = backbone.encode_sessions(batch, items)[real]
        logits = backbone.similarity_module(sessions, items) / self.logits_t
        return torch.nn.functional.cross_entropy(logits, batch["y"][real])


def _transformer(
    kind: type[SASRecModel | HSTUModel], events: pl.DataFrame, moment: datetime, temperature: float
) -> Iterator[Recommend]:
    seed_everything(SEED, verbose=False)
    length = _history_length(events)
    model = kind(
        n_factors=WIDTH,
        n_heads=2,
        session_max_len=length,
        # About a thousand positions a step, so that a log of few users still takes many steps.
        batch_size=max(16, 1024 // length),
        lr=2e-3,
        lightning_module_type=_SkipPadding,
        lightning_module_kwargs={"logits_t": temperature},
    )
    dataset = _dataset(events)
    while True:
        model.fit_partial(dataset, min_epochs=1, max_epochs=1)
        yield _recommender(model, dataset, moment)


def _fitted(model: ModelBase, events: pl.DataFrame, moment: datetime) -> Recommend:
    dataset = _dataset(events.unique(["user_id", "item_id"], maintain_order=True))
    return _recommender(model.fit(dataset), dataset, moment)


def _dataset(events: pl.DataFrame) -> Dataset:
    time = pl.col("timestamp").dt.replace_time_zone(None).dt.cast_time_unit("ns")
    frame = events.select("user_id", "item_id", weight=1.0, datetime=time)
    return Dataset.construct(frame.to_pandas())


def _recommender(model: ModelBase, dataset: Dataset, moment: datetime) -> Recommend:
    def recommend(users: list[str], k: int) -> pl.DataFrame:
        context = None
        if model.require_recommend_context:
            now = pd.Timestamp(moment).tz_localize(None).as_unit("ns")
            context = get_context(pd.DataFrame({Columns.User: users, Columns.Datetime: now}))
        lists = model.recommend(
            users, dataset, k, filter_viewed=True, on_unsupported_targets="ignore", context=context
        )
        return pl.from_pandas(lists).select("user_id", "item_id", "rank")

    return recommend

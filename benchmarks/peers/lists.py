"""NDCG@10 of the peers on every split: `.venv-peers/bin/python -m benchmarks.peers.lists`.

Each peer's settings, its number of epochs, and whether it learns from liked events or from all,
are chosen per log on the window that ends at the first cut-off. It is then refitted at each
cut-off. Users for whom it has no list get the popular items of the best validated window.

The budget is about 45 minutes of one core in all. A neural peer has 64 dimensions, learns from
liked events, and stops after PATIENCE epochs without gain or SEARCH_SECONDS of training, so a
wider search could do better. EASE sees the 3,000 most frequent items. Results are cached in
benchmarks/out/peers/lists; delete a file there to rerun it.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import polars as pl

from benchmarks.peers import list_models as models
from benchmarks.peers.list_models import Recommend
from benchmarks.peers.results import read, result_path, save, show
from benchmarks.splits import LOGS, PAIR, K, Split, splits, validation_split

PATIENCE = 5
SEARCH_SECONDS = 75

Fit = Callable[..., Iterator[Recommend]]
Choice = dict[str, Any]

EITHER = {"events": ["liked", "all"]}
LIKED = {"events": ["liked"]}
WINDOWS = [1, 3, 7, 30, 365, None]
PEERS: dict[str, tuple[Fit, dict[str, list[Any]]]] = {
    **{
        f"popular-{f'{days}d' if days else 'ever'}": (models.popularity, EITHER | {"days": [days]})
        for days in WINDOWS
    },
    "item-knn": (
        models.item_knn,
        EITHER | {"weighting": ["cosine", "tfidf", "bm25"], "neighbours": [50, 400]},
    ),
    "als": (
        models.als,
        EITHER | {"factors": [4, 32], "regularization": [1, 30], "alpha": [1, 10]},
    ),
    "ease": (models.ease, EITHER | {"regularization": [200, 2000]}),
    "sasrec": (models.sasrec, LIKED),
    "youtube-dnn": (models.youtube_dnn, LIKED),
    "hstu": (models.hstu, LIKED),
}


def epochs(fit: Fit, split: Split, events: str, **own: Any) -> Iterator[tuple[Recommend, float]]:
    """The model after each epoch, with the processor seconds spent on training so far."""
    train = split.train.filter("liked") if events == "liked" else split.train
    spent, start = 0.0, time.process_time()
    for recommend in fit(train, split.moment, **own):
        spent += time.process_time() - start
        yield recommend, spent
        start = time.process_time()


def unmet_lists(split: Split, *recommenders: Recommend) -> pl.DataFrame:
    """The first recommender's lists without the items already met, filled from the next."""
    met = split.train.filter(pl.col("user_id").is_in(split.users))
    depth = K + met["user_id"].value_counts().select(pl.col("count").max()).item()
    proposed = [
        recommend(split.users, depth).select(*PAIR, pl.col("rank").cast(pl.Int64), turn=turn)
        for turn, recommend in enumerate(recommenders)
    ]
    return (
        pl.concat(proposed)
        .join(met, on=PAIR, how="anti")
        .sort("turn", "rank")
        .unique(PAIR, keep="first", maintain_order=True)
        .select(*PAIR, rank=pl.int_range(1, pl.len() + 1).over("user_id"))
        .filter(pl.col("rank") <= K)
    )


def choose(fit: Fit, grid: dict[str, list[Any]], split: Split, *fill: Recommend) -> Choice:
    """The settings and the number of epochs that do best on `split`."""
    trials = []
    for values in product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        curve: list[float] = []
        for recommend, seconds in epochs(fit, split, **settings):
            curve.append(split.ndcg(unmet_lists(split, recommend, *fill)))
            if len(curve) - curve.index(max(curve)) > PATIENCE or seconds > SEARCH_SECONDS:
                break
        trials.append({"settings": settings, "epochs": curve.index(max(curve)) + 1, "curve": curve})
    return max(trials, key=lambda trial: max(trial["curve"]))


def measure(peer: str, log: str) -> list[dict[str, Any]]:
    fit, grid = PEERS[peer]
    validation = validation_split(log)
    window = choose(models.popularity, EITHER | {"days": WINDOWS}, validation)["settings"]

    def popular(split: Split) -> Recommend:
        return next(epochs(models.popularity, split, **window))[0]

    chosen = choose(fit, grid, validation, popular(validation))
    rows = []
    for split in splits(log):
        *_, (recommend, seconds) = islice(
            epochs(fit, split, **chosen["settings"]), chosen["epochs"]
        )
        rows.append(
            {
                "peer": peer,
                "log": log,
                "split": split.name,
                "ndcg": split.ndcg(unmet_lists(split, recommend, popular(split))),
                "train_seconds": seconds,
                "epochs": chosen["epochs"],
                "settings": json.dumps(chosen["settings"]),
                "validation_curve": chosen["curve"],
            }
        )
    return rows


def main(peers: list[str]) -> None:
    for peer, log in product(peers or PEERS, LOGS):
        path = result_path("lists", f"{log}.{peer}")
        if not path.exists():
            print(f"Measuring {peer} on {log}", file=sys.stderr)
            save(path, measure(peer, log))
    results = read("lists")
    for figure in ("ndcg", "train_seconds"):
        print(f"{figure}, mean over the cut-offs")
        show(results.pivot("log", index="peer", values=figure, aggregate_function="mean"))


if __name__ == "__main__":
    main(sys.argv[1:])

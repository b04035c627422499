"""The public logs, cut in time, and the one measure that every list is judged by.

A split trains on everything before one moment. Its truth is the items that returning users first
meet, and like, in the next tenth of the log. This module needs only Polars, so that the peers'
environment and watchnext's share it.
"""

import os
import shutil
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, cached_property
from pathlib import Path

import polars as pl

OUT = Path(__file__).parent / "out"
CUTS = (70, 80, 90)
WINDOW = 10
K = 10
PAIR = ["user_id", "item_id"]


@dataclass(frozen=True)
class Log:
    files: dict[str, str]
    """The file of each table, under the name of its `watchnext init` option."""
    columns: dict[str, pl.Expr]
    liked: pl.Expr


def _time(ticks: pl.Expr, per_second: int = 1) -> pl.Expr:
    return (ticks.cast(pl.Int64) * (10**6 // per_second)).cast(pl.Datetime("us", "UTC"))


def _field(index: int) -> pl.Expr:
    return pl.col("line").str.split("::").list.get(index)


LOGS = {
    "kuairand-pure": Log(
        {
            "events": "log_standard.csv",
            "items": "video_features_basic_pure.csv",
            "users": "user_features_pure.csv",
        },
        {
            "user_id": pl.col("user_id"),
            "item_id": pl.col("video_id"),
            "timestamp": _time(pl.col("time_ms"), per_second=1000),
            "surface": pl.col("tab"),
            "click": pl.col("is_click").cast(pl.Float32),
            "like": pl.col("is_like").cast(pl.Float32),
            "watch_seconds": pl.col("play_time_ms").cast(pl.Float32) / 1000,
        },
        pl.col("click") == 1,
    ),
    "movietweetings": Log(
        {"events": "ratings.dat", "items": "movies.dat"},
        {
            "user_id": _field(0),
            "item_id": _field(1),
            "timestamp": _time(_field(3)),
            "rating": _field(2).cast(pl.Float32),
        },
        pl.col("rating") >= 7,
    ),
    "ml-latest-small": Log(
        {"events": "ratings.csv", "items": "movies.csv"},
        {
            "user_id": pl.col("userId"),
            "item_id": pl.col("movieId"),
            "timestamp": _time(pl.col("timestamp")),
            "rating": pl.col("rating").cast(pl.Float32),
        },
        pl.col("rating") >= 4,
    ),
}


def table_path(log: str, table: str) -> Path:
    folder = os.environ.get("WATCHNEXT_TEST_DATA")
    if not folder:
        raise SystemExit("Set WATCHNEXT_TEST_DATA to the folder that holds the public logs.")
    return Path(folder).resolve() / log / LOGS[log].files[table]


@cache
def _rows(log: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events file as text, and the same rows under canonical names."""
    path = table_path(log, "events")
    if path.suffix == ".csv":
        raw = pl.read_csv(path, infer_schema=False)
    else:
        raw = pl.DataFrame({"line": path.read_text(encoding="utf-8").splitlines()})
    return raw, raw.select(**LOGS[log].columns).with_columns(liked=LOGS[log].liked)


def load(log: str) -> pl.DataFrame:
    """One row per impression, in time order, with `liked` beside the log's own feedback."""
    return _rows(log)[1].group_by(*PAIR, "timestamp").agg(pl.all().max()).sort("timestamp", *PAIR)


@dataclass(frozen=True)
class Split:
    log: str
    name: str
    moment: datetime
    train: pl.DataFrame
    test: pl.DataFrame

    @classmethod
    def at(cls, log: str, percent: int) -> "Split":
        """Cuts where `percent` of the events have happened."""
        events = load(log)
        times = events["timestamp"]
        moment = times[len(times) * percent // 100]
        if percent + WINDOW < 100:
            events = events.filter(times < times[len(times) * (percent + WINDOW) // 100])
        return cls.of(log, f"{log}-{percent}", events, moment)

    @classmethod
    def of(cls, log: str, name: str, events: pl.DataFrame, moment: datetime) -> "Split":
        before = pl.col("timestamp") < moment
        return cls(log, name, moment, events.filter(before), events.filter(~before))

    @cached_property
    def truth(self) -> pl.DataFrame:
        return (
            self.test.filter("liked")
            .join(self.train, on="user_id", how="semi")
            .join(self.train, on=PAIR, how="anti")
            .select(PAIR)
            .unique()
            .sort(PAIR)
        )

    @property
    def users(self) -> list[str]:
        """The users who are judged."""
        return self.truth["user_id"].unique().sort().to_list()

    def ndcg_by_user(self, lists: pl.DataFrame) -> pl.DataFrame:
        """NDCG@10 of a `user_id, item_id, rank` frame, with ranks from 1.

        Each system filters what a user has met: such an item in a list is a wasted slot.
        A judged user with no list scores zero.
        """
        discount = 1 / (pl.col("rank") + 1).log(2)
        top = lists.select(pl.col(PAIR).cast(pl.String), "rank").filter(pl.col("rank") <= K)
        if top.select("user_id", "rank").is_duplicated().any() or (top["rank"] < 1).any():
            raise ValueError("Each user's ranks must be distinct and start from 1.")
        gained = (
            top.group_by(PAIR)
            .agg(pl.col("rank").min())
            .join(self.truth, on=PAIR, how="semi")
            .group_by("user_id")
            .agg(gained=discount.sum())
        )
        return (
            self.truth.with_columns(rank=pl.int_range(1, pl.len() + 1).over("user_id"))
            .filter(pl.col("rank") <= K)
            .group_by("user_id")
            .agg(ideal=discount.sum())
            .join(gained, on="user_id", how="left")
            .select("user_id", ndcg=pl.col("gained").fill_null(0) / pl.col("ideal"))
            .sort("user_id")
        )

    def ndcg(self, lists: pl.DataFrame) -> float:
        return float(self.ndcg_by_user(lists).select(pl.col("ndcg").mean()).item())

    def write(self, folder: Path) -> dict[str, Path]:
        """Writes the training part as the publisher's files, keyed by `watchnext init` option.

        Beside them go `users.txt` for `recommend --users`, and `pairs.csv` for `score`.
        """
        folder.mkdir(parents=True, exist_ok=True)
        paths = {table: folder / name for table, name in LOGS[self.log].files.items()}
        for table in paths.keys() - {"events"}:
            shutil.copyfile(table_path(self.log, table), paths[table])
        raw, canonical = _rows(self.log)
        before = raw.filter(canonical["timestamp"] < self.moment)
        if paths["events"].suffix == ".csv":
            before.write_csv(paths["events"])
        else:
            before.write_csv(paths["events"], include_header=False, quote_style="never")
        (folder / "users.txt").write_text("".join(f"{user}\n" for user in self.users))
        self.test.select(*PAIR, "timestamp", pl.col("^surface$")).write_csv(folder / "pairs.csv")
        return paths


def splits(log: str) -> list[Split]:
    return [Split.at(log, percent) for percent in CUTS]


def validation_split(log: str) -> Split:
    """Ends at the first cut-off, so a choice made here has seen no test window."""
    return Split.at(log, CUTS[0] - WINDOW)


def prediction_split() -> Split:
    """KuaiRand, with its last 48 hours to predict."""
    log = "kuairand-pure"
    events = load(log)
    return Split.of(log, f"{log}-last-days", events, events["timestamp"][-1] - timedelta(days=2))


def prediction_metrics(test: pl.DataFrame, predicted: pl.DataFrame) -> dict[str, float]:
    """Judges `click`, `like` and `watch_seconds` predicted for each row of `test`, in order."""
    names = ("click", "like", "watch_seconds")
    both = test.hstack(predicted.select(pl.col(names).cast(pl.Float64).name.prefix("predicted_")))
    error = pl.col("predicted_watch_seconds") - pl.col("watch_seconds")
    by_user = both.group_by("user_id").agg(auc=_auc("click"))
    return both.select(
        click_auc=_auc("click"),
        user_click_auc=pl.lit(by_user["auc"].drop_nans().mean()),
        like_auc=_auc("like"),
        watch_rmse=error.pow(2).mean().sqrt(),
        click_total=pl.col("predicted_click").sum() / pl.col("click").sum(),
        watch_total=pl.col("predicted_watch_seconds").sum() / pl.col("watch_seconds").sum(),
    ).row(0, named=True)


def _auc(name: str) -> pl.Expr:
    """The rank-sum form, which is NaN where only one class occurs."""
    label = pl.col(name).cast(pl.Float64)
    positives = label.sum()
    ranks = (pl.col(f"predicted_{name}").rank() * label).sum()
    return (ranks - positives * (positives + 1) / 2) / (positives * (pl.len() - positives))

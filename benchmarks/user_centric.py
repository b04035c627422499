"""User-centric ranking, new videos and warm starts, tested on the production models."""

import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from benchmarks import study
from benchmarks.study import (
    FOLDER,
    Data,
    Metrics,
    fit_ranker,
    main,
    predict,
    real,
    simulated,
    table,
)
from benchmarks.taste_groups import new_video_gains
from watchnext.components.evaluation import estimates
from watchnext.components.ranking.examples import Examples
from watchnext.components.recommender.bundle import EVALUATED, SHIPPED, Bundle, Lineage
from watchnext.components.recommender.model import Model, parameter_count
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.warm_start import parent_model
from watchnext.core.settings.objectives import Objective
from watchnext.features.clock import DAY, to_datetime
from watchnext.features.log import Log
from watchnext.features.rows import item_rows
from watchnext.features.store import Snapshot

SEEDS = (0, 1)
measure = partial(study.measure, seeds=SEEDS)
FORMULATIONS = ("item", "user", "hybrid")
LOGS = {
    "MovieLens": "ml-latest-small",
    "MovieTweetings": "movietweetings",
    "KuaiRand": "kuairand-pure",
}
GROUPS = {"taste_groups": 6, "content": False, "half_life_days": None, "ranker": "random"}


def _public(name: str, multi_task: bool) -> Data:
    """The first objective is the one judged: a click, or a rating that counts as a like."""
    data = real(LOGS[name])
    if (rating := data.settings.objectives.get("rating")) is not None:
        liked = (pl.col("rating") >= rating.liked_from).cast(pl.Float32)
        events = data.events.with_columns(like=liked, like__at="rating__at")
        objectives = {"like": Objective(), "rating": rating}
        data = replace(
            data,
            events=events,
            settings=data.settings.model_copy(update={"objectives": objectives}),
        )
    return data if multi_task else data.only(next(iter(data.settings.objectives)))


def _quality(model: Model, log: Log, rows: np.ndarray, quintiles: bool = False) -> Metrics:
    examples = Examples(model.ranker, model.facts.shape.priors, log, rows, model.own)
    label, predicted = examples.labels[:, 0], model.ranker.heads.values(examples.logits())[:, 0]
    user, users = log.user[rows], len(log.users.ids)

    def scores(suffix: str, part: np.ndarray) -> Metrics:
        asked = (label[part], predicted[part], user[part], users)
        return {
            f"AUC{suffix}": estimates.auc(*asked).value,
            f"NCE{suffix}": estimates.normalised_cross_entropy(*asked).value,
        }

    found = scores("", np.arange(len(rows)))
    if quintiles:
        # By the user's number of training events, with ties in the order of a hash.
        activity = np.bincount(log.user[: rows[0]], minlength=users)[user]
        for number, part in enumerate(
            np.array_split(np.lexsort((log.users.ids.keys[user], activity)), 5)
        ):
            found |= scores(f" Q{number + 1}", part)
    return found


def _held_out(data: Data) -> Metrics:
    log, started = data.log(), time.process_time()
    model, timeline = fit_ranker(data, log)
    found = {
        "CPU seconds": time.process_time() - started,
        "parameters": parameter_count(model.ranker),
    }
    if model.ranker.user.hashed:
        found["collisions"] = model.ranker.user.collision_rate(
            log.users.ids.keys[np.unique(log.user)]
        )
    return found | _quality(model, log, log.between(timeline.gate, log.end), quintiles=True)


def formulations() -> None:
    results = [
        measure(
            "formulations",
            f"{name}, {'multi' if multi else 'single'}-task, {form}",
            lambda seed, n=name, m=multi, f=form: _held_out(
                _public(n, m).set(seed, f"ranker.formulation={f}")
            ),
        )
        for name in LOGS
        for multi in (False, True)
        for form in FORMULATIONS
    ]
    table("Formulations", results, "AUC", "NCE", "parameters", "CPU seconds")
    for measure_ in ("AUC", "NCE"):
        columns = [f"{measure_} Q{number}" for number in range(1, 6)]
        table(f"{measure_} by user activity, least active first", results, *columns, digits=3)


def lists() -> None:
    """On taste groups with no content, where the lists are all that a model has to go on."""

    def variant(name: str, *overrides: str) -> pl.DataFrame:
        def fit(seed: int) -> Metrics:
            data = simulated(10, seed=seed, users=400, videos=150, uploads_per_day=5, **GROUPS)[0]
            return _held_out(
                data.only("click").set(
                    seed, "ranker.formulation=user", "ranker.list_length=16", *overrides
                )
            )

        return measure("lists", name, fit)

    sample, columns = variant("uniform sample"), ("AUC", "NCE", "CPU seconds")
    cuts = [
        variant("uniform sample, attention", "ranker.pooling=attention"),
        variant("Louvain clusters", "ranker.cut=cluster"),
        variant("inner-product retrieval", "ranker.cut=retrieve"),
    ]
    table("Cutting a video's users to 16 (simulated)", [sample, *cuts], *columns)
    sizes = [variant(f"{rows} rows", f"ranker.hash_size={rows}") for rows in (128, 1024)]
    widths = [variant(f"width {width}", f"ranker.width={width}") for width in (4, 64)]
    table("Hash size and width (simulated)", [*sizes, sample, *widths], "AUC", "NCE", "collisions")


def _sixty_days(form: str, seed: int) -> Metrics:
    """Each day is judged and then trained on. Ids unseen for ten days' worth of events retire."""
    data = simulated(
        60, seed=seed, users=250, videos=200, uploads_per_day=60, half_life_days=3, newcomers=0.0
    )[0]
    data = data.only("click").set(seed, f"ranker.formulation={form}")
    log = data.log()
    first = int(log.time[0]) // DAY * DAY
    start = replace(
        data, events=data.events.filter(pl.col("timestamp") < to_datetime(first + 10 * DAY))
    )
    model, _ = fit_ranker(start, (early := start.log()), early.end)
    found = {}
    for day in range(10, 60):
        since, until = first + day * DAY, first + (day + 1) * DAY
        found[f"NCE {day}"] = _quality(model, log, log.between(since, until))["NCE"]
        fitting.advance_ranker(model, log, since, until)
        found[f"parameters {day}"] = parameter_count(model.ranker)
        seen = len(np.unique(log.item[log.between(0, until)])) - len(model.ranker.item.weight)
        found[f"unretired {day}"] = found[f"parameters {day}"] + seen * model.ranker.item.width * (
            form != "user"
        )
    return found | {"NCE, last 10 days": np.mean([found[f"NCE {day}"] for day in range(50, 60)])}


def churn() -> None:
    results = [measure("churn", form, partial(_sixty_days, form)) for form in FORMULATIONS]
    table(
        "Sixty days with churn (simulated)",
        results,
        "parameters 10",
        "parameters 59",
        "unretired 59",
        "NCE, last 10 days",
    )
    figure, days = Figure(figsize=(9, 3.4), layout="constrained"), range(10, 60)
    size, quality = figure.subplots(1, 2)
    for colour, form, rows in zip(("C0", "C1", "C2"), FORMULATIONS, results, strict=True):
        for axes, name, style in (
            (size, "parameters", "-"),
            (size, "unretired", ":"),
            (quality, "NCE", "-"),
        ):
            values = rows.select(f"{name} {day}" for day in days).to_numpy()
            mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
            axes.plot(days, mean, style, color=colour, label=form if style == "-" else None)
            axes.fill_between(days, mean - spread, mean + spread, color=colour, alpha=0.1)
    size.set(xlabel="day", title="Parameters (dotted: if no id retired)", ylim=0)
    quality.set(xlabel="day", title="Click NCE on the next day")
    size.legend()
    figure.suptitle(f"Simulated; mean and deviation of {len(SEEDS)} seeds", fontsize="medium")
    figure.savefig(FOLDER / "churn.png", dpi=100)


def _new_videos(groups: int, seed: int, *overrides: str) -> Metrics:
    """Each video is judged on many users, whose clicks are drawn from its true appeal."""
    settings = GROUPS | {"taste_groups": groups, "drift": 0.0, "newcomers": 0.0}
    data, world = simulated(14, seed=seed, users=1_000, videos=200, uploads_per_day=15, **settings)
    data = data.only("click").set(seed, *overrides)
    trained = pl.col("timestamp") < data.events["timestamp"].quantile(10 / 14)
    past, later = data.events.filter(trained), data.events.filter(~trained)
    model, _ = fit_ranker(data, (log := replace(data, events=past).log()), log.end)
    since = later.join(past, on="item_id", how="anti").drop_nulls("item_id")
    since = since.filter(
        pl.int_range(pl.len()).over("item_id") < 30, pl.len().over("item_id") >= 30
    )
    events = pl.concat([past, since])
    users = past["user_id"].unique().sort().sample(200, seed=seed).to_frame()
    log, found, random = replace(data, events=events).log(), {}, np.random.default_rng(seed)
    for name, rows in (("new", since), ("old", past.drop_nulls("item_id"))):
        pairs = users.join(rows.select("item_id").unique().sort("item_id"), how="cross")
        pairs = pairs.join(events, on=["user_id", "item_id"], how="anti", maintain_order="left")
        clicked = random.random(len(pairs)) < world.truth(pairs)["appeal"].to_numpy()
        predicted, nobody = (
            predict(model, log, pairs)["click"].to_numpy(),
            np.zeros(len(pairs), int),
        )
        found[f"{name} videos' AUC"] = estimates.auc(clicked, predicted, nobody, 1).value
    return found | {
        "share of the gain": (found["new videos' AUC"] - 0.5) / (found["old videos' AUC"] - 0.5),
        "clicks per new video": since["click"].sum() / since["item_id"].n_unique(),
    }


def new_videos() -> None:
    def pure(seed: int) -> Metrics:
        old, new = new_video_gains(seed)
        return {
            "new videos' AUC": new + 0.5,
            "old videos' AUC": old + 0.5,
            "share of the gain": new / old,
        }

    results = [
        measure("new_videos", "taste groups alone", pure),
        measure("new_videos", "the full simulator with six groups", partial(_new_videos, 6)),
    ]
    table("Videos with 30 impressions since training (simulated)", results, digits=3)


def _warm_start(seed: int) -> Metrics:
    data = simulated(32, seed=seed, users=500)[0].set(seed)
    first = data.events["timestamp"].dt.truncate("1d").min()
    old, new = (
        replace(
            data,
            events=data.events.filter(pl.col("timestamp") < pl.lit(first) + pl.duration(days=days)),
        ).log()
        for days in (30, 31)
    )
    with tempfile.TemporaryDirectory() as folder:
        evaluated = fitting.train(old, data.settings, Timeline.cut(old)).model
        states = {EVALUATED: evaluated, SHIPPED: fitting.caught_up(evaluated, old)}
        champion = Bundle.write(Path(folder), states, Snapshot(*item_rows(old), {}), Lineage())
        timeline, started = Timeline.cut(new), time.process_time()
        parent = parent_model(champion, data.settings, new, timeline, 0)
        warm = fitting.caught_up(fitting.advance(parent, new, timeline.gate).model, new)
        middle = time.process_time()
    full = fitting.caught_up(fitting.train(new, data.settings, timeline).model, new)
    seconds, log = (middle - started, time.process_time() - middle), data.log()
    nce = [_quality(model, log, log.between(new.end, log.end))["NCE"] for model in (warm, full)]
    return {
        "warm CPU seconds": seconds[0],
        "full CPU seconds": seconds[1],
        "time ratio": seconds[0] / seconds[1],
        "warm NCE": nce[0],
        "full NCE": nce[1],
        "NCE ratio": nce[0] / nce[1],
    }


def warm_start() -> None:
    table(
        "One more day after 30 (simulated)",
        [measure("warm_start", "default", _warm_start)],
        digits=3,
    )


if __name__ == "__main__":
    main([formulations, lists, churn, new_videos, warm_start])

"""The claims of the two YouTube papers, tested on the production models."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import torch
from scipy.stats import spearmanr

from benchmarks import census as census_income
from benchmarks.peers.results import read
from benchmarks.splits import prediction_metrics, prediction_split
from benchmarks.study import (
    Data,
    Metrics,
    fit_ranker,
    main,
    measure,
    predict,
    real,
    simulated,
    table,
)
from watchnext.components.evaluation import replay
from watchnext.components.evaluation.offline import Evaluation, Window
from watchnext.components.ranking.examples import Examples
from watchnext.components.training import fitting, loop
from watchnext.components.training.timeline import Timeline

DAYS, USERS = 8, 500


def _world(seed: int) -> Data:
    return simulated(DAYS, seed=seed, users=USERS)[0]


def _mean_average_precision(data: Data) -> Metrics:
    """Of each held-out watch, among all the videos that its user had not watched."""
    log = data.log()
    timeline = Timeline.cut(log)
    model = fitting.new_model(
        log,
        data.set(
            data.settings.training.seed, "retrieval.sources={cowatch: 0, factors: 0}"
        ).settings,
        timeline,
    )
    fitting.advance_sources(
        model, log, 0, timeline.validation, log.between(timeline.validation, timeline.gate)
    )
    fitting.advance_sources(model, log, timeline.validation, timeline.gate)
    rows = loop.sample(replay.watches(log, timeline.gate, log.end), 4_000)
    queries, items, network = (
        log.queries_at(rows),
        log.snapshot(timeline.gate),
        model.neural.network,
    )
    with torch.no_grad():
        scores = (
            network.user_vectors(queries)
            @ network.item_vectors(log.catalog, items.index, items.row).T
        )
    scores, target = scores.numpy(), (np.arange(len(rows)), log.item[rows])
    own = scores[target]
    scores[queries.watched.flat()[::-1]] = -np.inf
    scores[items.open_from > queries.time[:, None]] = -np.inf
    scores[target] = own
    return {"MAP": np.mean(1 / (scores >= own[:, None]).sum(axis=1))}


def candidates() -> None:
    def variant(name: str, source, *overrides: str) -> pl.DataFrame:
        settings = [f"retrieval.network.{override}" for override in overrides]
        return measure(
            "candidates",
            name,
            lambda seed: _mean_average_precision(source(seed).set(seed, *settings)),
        )

    def world(seed: int) -> Data:
        return simulated(15, seed=seed, users=1_000)[0]

    groups = {
        "watches": "inputs=[]",
        "+ searches": "inputs=[searches]",
        "+ example age": "inputs=[searches, example_age]",
        "all but example age": "inputs=[searches, context, demographics, content]",
    }
    default = variant("all features, one layer of 128 (default)", world)
    table(
        "Feature groups (simulated)", [*(variant(n, world, o) for n, o in groups.items()), default]
    )
    depths = {"no layer": "[]", "256-128": "[256, 128]", "512-256-128": "[512, 256, 128]"}
    table(
        "Depth (simulated)",
        [default, *(variant(n, world, f"layers={o}") for n, o in depths.items())],
    )

    def tweets(seed: int) -> Data:
        return real("movietweetings")

    without = variant("MovieTweetings without example age", tweets, groups["all but example age"])
    table("Example age", [without, with_it := variant("MovieTweetings with it", tweets)])
    attention = [
        variant(f"{name}, attention", source, "encoder=attention")
        for name, source in (("simulated", world), ("MovieTweetings", tweets))
    ]
    table("User encoder", [default, attention[0], with_it, attention[1]])


def _pairwise_loss(data: Data) -> Metrics:
    """The share of watch time on (watched, unwatched) pairs of one page that are misordered."""
    data = replace(data, events=data.events.with_columns(pl.col("watch_seconds").fill_null(0)))
    log = data.log()
    model, timeline = fit_ranker(data, log)
    rows = log.between(timeline.gate, log.end)
    logits = Examples(model.ranker, model.facts.shape.priors, log, rows, model.own).logits(
        positioned=False
    )
    shown = log.rows[rows].select(
        "request_id", "watch_seconds", score=pl.Series(logits[:, 0].numpy())
    )
    watched = pl.col("watch_seconds") > 0
    pairs = shown.filter(watched).join(shown.filter(~watched), on="request_id")
    wrong = pairs.filter(pl.col("score") <= pl.col("score_right"))
    return {"pairwise loss": wrong["watch_seconds"].sum() / pairs["watch_seconds"].sum()}


def watch_time() -> None:
    def variant(name: str, layers: str, *overrides: str) -> pl.DataFrame:
        plain = (
            f"ranker.shared={layers}",
            "ranker.expert=[]",
            "ranker.tower=[]",
            "objectives.watch_seconds.observed=impression",
        )
        return measure(
            "watch_time",
            name,
            lambda seed: _pairwise_loss(
                _world(seed).only("watch_seconds").set(seed, *plain, *overrides)
            ),
        )

    results = [
        variant("no hidden layer", "[]"),
        variant("64", "[64]"),
        variant("128-64", "[128, 64]"),
        variant("256-128-64", "[256, 128, 64]"),
        variant("128-64, no powers", "[128, 64]", "ranker.powers=false"),
        variant("128-64, no watch-time weights", "[128, 64]", "ranker.watch_time_weights=false"),
    ]
    table("Ranking by watch time (simulated)", results)


def _objectives(data: Data) -> Metrics:
    log = data.log()
    model, timeline = fit_ranker(data, log)
    Window(log, timeline.gate, log.end).predictions(model, found := Evaluation())
    names = ("click.auc", "like.auc", "watch_seconds.rmse")
    top = found.expert_use.max()
    return {n: found.metrics[n].value for n in names} | {
        "largest gate": top,
        "collapsed": top > 0.9,
    }


def _shared_bottom(data: Data) -> Data:
    """As many multiplications as the experts, their gates, the mixing and the towers take."""
    own, tasks = data.settings.ranker, len(data.settings.objectives)
    inputs, width, tower = own.shared[-1], own.expert[0], own.tower[0]
    budget = own.experts * (inputs * width + tasks * (inputs + width)) + tasks * width * tower
    equal = f"ranker.expert=[{round(budget / (inputs + tasks * tower))}]"
    return data.set(data.settings.training.seed, "ranker.architecture=shared_bottom", equal)


def experts() -> None:
    def variant(name: str, data) -> pl.DataFrame:
        return measure("experts", name, lambda seed: _objectives(data(seed)))

    results = [
        variant("simulated, MMoE", lambda s: _world(s).set(s)),
        variant("simulated, shared bottom", lambda s: _shared_bottom(_world(s).set(s))),
        variant("KuaiRand, MMoE", lambda s: real("kuairand-pure").set(s)),
        variant("KuaiRand, shared bottom", lambda s: _shared_bottom(real("kuairand-pure").set(s))),
    ]
    table("MMoE against a shared bottom", results, "click.auc", "like.auc", "watch_seconds.rmse")
    plain = variant(
        "simulated, no gate dropout", lambda s: _world(s).set(s, "ranker.gate_dropout=0")
    )
    table("Gate collapse", [results[0], plain, results[2]], "largest gate", "collapsed", digits=2)


def census() -> None:
    variants = census_income.VARIANTS
    table(
        "Census-Income",
        [measure("census", name, partial(census_income.fit, name)) for name in variants],
    )


def _appeal(logger: str, treatment: str, seed: int) -> Metrics:
    users = 1_000 if logger == "skewed" else 400
    data, world = simulated(7, seed=seed, users=users, videos=60, uploads_per_day=2, ranker=logger)
    data = data.set(seed, f"ranker.position={treatment}")
    log = data.log()
    model, timeline = fit_ranker(data, log)
    Window(log, timeline.gate, log.end).predictions(model, found := Evaluation())
    fitting.advance_ranker(model, log, timeline.gate, log.end)
    sample = data.events["user_id"].unique().sort().sample(150, seed=seed).to_frame()
    pairs = sample.join(data.items.select("item_id").unique().sort("item_id"), how="cross")
    both = world.truth(pairs).hstack(predict(model, log, pairs).select(predicted="click"))
    videos = both.group_by("item_id").agg(pl.col("appeal", "predicted").mean())
    watch = pl.DataFrame(
        model.ranker.heads.per_impression(found.predictions),
        list(data.settings.objectives),
        orient="row",
    )
    actual = log.rows[log.between(timeline.gate, log.end)]
    return {
        "rank correlation": spearmanr(videos["appeal"], videos["predicted"]).statistic,
        "clicks, predicted over actual": watch["click"].sum() / actual["click"].sum(),
        "watch time, the same": watch["watch_seconds"].sum() / actual["watch_seconds"].sum(),
    }


def position() -> None:
    results = [
        measure("position", f"{logger} logger, {treatment}", partial(_appeal, logger, treatment))
        for logger in ("skewed", "good", "random")
        for treatment in ("tower", "input", "adversarial", "none")
    ]
    table("Position bias (simulated)", results, digits=3)


def predictions() -> None:
    split = prediction_split()

    def fit(seed: int) -> Metrics:
        data = real("kuairand-pure").set(seed)
        data = replace(data, events=data.events.filter(pl.col("timestamp") < split.moment))
        log = data.log(split.test.select("user_id", "item_id"))
        model, _ = fit_ranker(data, log, log.end)
        return prediction_metrics(split.test, predict(model, log, split.test))

    ours = measure("predictions", "watchnext", fit)
    peers = read("predictions").rename({"peer": "variant"}).select(ours.columns)
    table("KuaiRand's last two days", [ours, peers])


if __name__ == "__main__":
    main([candidates, watch_time, experts, census, position, predictions])

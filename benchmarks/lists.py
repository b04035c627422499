"""The quality of lists: beside other libraries on public logs, and in a simulated closed loop."""

import copy
import time
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from benchmarks.peers.results import read, show
from benchmarks.splits import CUTS, LOGS, K, Split
from benchmarks.study import Data, Metrics, main, measure, real, table
from watchnext.components.recommender.funnel import BATCH, Funnel
from watchnext.components.recommender.model import Model
from watchnext.components.retrieval.pool import places
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.features.clock import micros
from watchnext.features.log import Log, contexts
from watchnext.features.state import Queries


def _shipped(data: Data, log: Log) -> Model:
    """The model that `watchnext run` would ship."""
    return fitting.caught_up(fitting.train(log, data.settings, Timeline.cut(log)).model, log)


def _recommend(funnel: Funnel, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
    pools = {
        first: funnel.recommend(queries.take(slice(first, first + BATCH)), K).pool
        for first in range(0, len(queries), BATCH)
    }
    return np.concatenate([p.query + first for first, p in pools.items()]), np.concatenate(
        [p.item for p in pools.values()]
    )


def _quality(name: str, cut: int) -> Metrics:
    split, data = Split.at(name, cut), real(name)
    data = replace(data, events=data.events.filter(pl.col("timestamp") < split.moment))
    log, started = data.log(), time.process_time()
    model = _shipped(data, log)
    found = {"CPU seconds": time.process_time() - started}
    funnel, users = Funnel(model, log.snapshot(log.end)), pl.Series(split.users)
    queries = log.queries(log.users.ids.index(users), np.full(len(users), log.end))

    def frame(query: np.ndarray, item: np.ndarray) -> pl.DataFrame:
        videos = log.catalog.ids.series.gather(item)
        return pl.DataFrame(
            {"user_id": users.gather(query), "item_id": videos, "rank": places(query) + 1}
        )

    def recall(lists: pl.DataFrame) -> float:
        return len(split.truth.join(lists, on=["user_id", "item_id"], how="semi")) / len(
            split.truth
        )

    offered = funnel.shortlists(queries, [queries.watched])
    pool = offered.pool(model.quotas)
    found |= {
        "NDCG both stages": split.ndcg(frame(*_recommend(funnel, queries))),
        "recall pooled": recall(frame(pool.query, pool.item)),
    }
    for source, lists, quota in zip(model.sources, offered.item, model.quotas, strict=True):
        query, place = np.nonzero(lists[:, :quota] >= 0)
        own = frame(query, lists[query, place])
        found |= {f"NDCG {source}": split.ndcg(own), f"recall {source}": recall(own)}
    return found


def public_logs() -> None:
    results = [measure("lists_quality", name, partial(_quality, name), CUTS) for name in LOGS]
    for kind in ("NDCG", "recall"):
        columns = [column for column in results[0].columns if column.startswith(kind)]
        table(f"{kind} by source, over cut-offs", results, *columns, digits=3)
    ours = pl.concat(results).select(
        peer=pl.lit("watchnext"), log="variant", ndcg="NDCG both stages"
    )
    everyone = pl.concat([ours, read("lists").select(ours.columns)]).pivot(
        "log", index="peer", values="ndcg", aggregate_function="mean"
    )
    show(everyone)
    ratios = {name: everyone[0, name] / everyone[1:, name].max() for name in LOGS}
    print({name: round(ratio, 3) for name, ratio in ratios.items()})
    print(
        f"Geometric mean against the best peer: {np.exp(np.log(list(ratios.values())).mean()):.3f}"
    )


def _closed_loop(overrides: list[str], seed: int) -> Metrics:
    """True satisfied watch time on the next day, from one model under three sets of weights."""
    world = World(WorldSettings(seed=seed, users=800))
    data = Data.played(world, 10).set(seed, *overrides)
    log = data.log(world.users().select("user_id"))
    model = _shipped(data, log)
    fitted, found = model.weights, {}
    choices = {
        "fitted": fitted,
        "clicks alone": {name: float(name == "click") for name in fitted},
        "equal": dict.fromkeys(fitted, 1.0),
    }
    for name, model.facts.weights in choices.items():
        funnel = Funnel(model, log.snapshot(log.end))

        def policy(requests: pl.DataFrame, funnel: Funnel = funnel) -> list[list[str]]:
            queries = log.queries(
                log.users.ids.index(requests["user_id"]), micros(requests["timestamp"])
            )
            query, item = _recommend(
                funnel, replace(queries, **contexts(requests, log.catalog.ids))
            )
            return [
                log.catalog.ids.series.gather(item[query == row]).to_list()
                for row in range(len(requests))
            ]

        truth = copy.deepcopy(world).run(1, policy).truth
        found[name] = truth["satisfied_watch_seconds"].sum() / 3_600
    return found


def closed_loop() -> None:
    variants = {"primary=watch_seconds": ["ranker.primary=watch_seconds"], "default": []}
    results = [measure("closed_loop", n, partial(_closed_loop, v)) for n, v in variants.items()]
    table("Satisfied hours in a day (simulated)", results)


if __name__ == "__main__":
    main([public_logs, closed_loop])

"""The few of a model's held-out metrics that a person looks at first."""

from collections.abc import Mapping
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    low: float
    high: float


def headline(metrics: Mapping[str, float]) -> list[Figure]:
    names = {"ndcg_at_10": "NDCG@10", "source.trending.ndcg_at_10": "NDCG@10 of trending"}
    for key in metrics:
        objective, _, measure = key.partition(".")
        if measure in ("auc", "rmse"):
            names[key] = f"{objective} {measure.upper()}"
    return [
        Figure(name, metrics[key], metrics[f"{key}.low"], metrics[f"{key}.high"])
        for key, name in names.items()
        if f"{key}.low" in metrics
    ]

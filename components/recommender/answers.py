"""A list as a caller gets it, with the reasons for each video."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import orjson

from watchnext.components.data.served import Served
from watchnext.core.errors import DataError
from watchnext.features.clock import to_datetime

_INNER = ("received", "detail", "items")


class UnknownItemError(DataError):
    """The catalogue has no such video."""


@dataclass(frozen=True)
class Recommendation:
    item_id: str
    score: float
    sources: list[str] = field(default_factory=list, repr=False)
    """The candidate sources that nominated it."""
    predictions: dict[str, float] = field(default_factory=dict, repr=False)
    """For each objective, per impression."""
    probability: float = field(default=1.0, repr=False)
    """The chance that exploration left it at this place."""


@dataclass(slots=True)
class Answer:
    item_ids: list[str]
    detail: dict[str, Any]
    """`score`, `ranks`, `predictions` and `probability` have a row for each video, or for the
    first videos; `quotas` and `objectives` name their columns."""
    degraded: bool = False


def explained(item_ids: Sequence[str], detail: Mapping[str, Any]) -> list[Recommendation]:
    """`detail` is an `Answer`'s, or the served log's copy of it."""
    found = []
    for place, item_id in enumerate(item_ids):
        sources, predictions = [], {}
        if place < len(detail["ranks"]):
            ranks = zip(detail["quotas"].items(), detail["ranks"][place], strict=True)
            sources = [name for (name, quota), rank in ranks if 0 < rank <= quota]
            # Trending also fills a list from below its quota.
            sources = sources or ([] if detail.get("given") else ["trending"])
            values = map(float, detail["predictions"][place])
            predictions = dict(zip(detail["objectives"], values, strict=True))
        chance = float(detail["probability"][place]) if "probability" in detail else 1.0
        score = float(detail["score"][place])
        found.append(Recommendation(item_id, score, sources, predictions, chance))
    return found


def account(served: Served) -> dict[str, Any]:
    """A served list with its reasons, ready for JSON."""
    videos = enumerate(explained(served.items, served.detail), 1)
    return {
        **{name: value for name, value in asdict(served).items() if name not in _INNER},
        "timestamp": to_datetime(served.timestamp).isoformat(),
        "context": served.context and orjson.loads(served.context),
        "degraded": bool(served.degraded),
        "failed": bool(served.failed),
        "explored": (served.detail or {}).get("explored"),
        "items": [{"position": position, **asdict(video)} for position, video in videos],
    }


def account_table(found: Mapping[str, Any]) -> str:
    facts = {n: v for n, v in found.items() if v and n != "items"}
    lines = [f"{name}: {f'{v:.1f}' if isinstance(v, float) else v}" for name, v in facts.items()]
    objectives = list(found["items"][0]["predictions"]) if found["items"] else []
    table = [["position", "item_id", "score", *objectives, "chance", "sources"]]
    for video in found["items"]:
        numbers = [video["score"], *map(video["predictions"].get, objectives), video["probability"]]
        cells = ["" if number is None else f"{number:.3g}" for number in numbers]
        table.append(
            [str(video["position"]), video["item_id"], *cells, ", ".join(video["sources"])]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        [*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    )

"""Infers from a log's feedback what the ranker should predict."""

from typing import Any

import polars as pl

from watchnext.components.data import names
from watchnext.components.data.merge import merge_events
from watchnext.components.data.sample import SAMPLE_ROWS, Sample, share
from watchnext.components.data.schema import feedback_in
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.settings.objectives import Objective


def infer_objectives(rows: pl.DataFrame, sample: Sample) -> dict[str, Objective]:
    feedback = feedback_in(rows.columns)
    events = merge_events(rows, feedback).filter(pl.col(c.ITEM).is_not_null())
    clicks = c.CLICK in feedback
    if clicks and not events[c.CLICK].sum() and sample.cells.height < SAMPLE_ROWS:
        raise DataError(
            f"{sample.origin} has no clicks, so there is nothing to learn from. Export a longer "
            "period, or drop the click column if every row is a watch."
        )
    objectives = {}
    for name in feedback:
        known = events[name].drop_nulls()
        if known.n_unique() < 2:
            sample.ignored[sample.columns.get(name, name)] = (
                "kept, but it never varies: no objective"
            )
            continue
        fields: dict[str, Any] = {"negative": name in names.NEGATIVE}
        if name == c.WATCH_SECONDS:
            fields["kind"] = "watch_time"
        elif name == c.RATING or name not in names.FLAGS and not known.is_in([0.0, 1.0]).all():
            fields["kind"] = "regression"
        if name == c.RATING:
            fields["liked_from"] = _liked_from(known)
        if name in names.ENGAGEMENT:
            fields["role"] = "engagement"
        if clicks and name != c.CLICK:
            unclicked = events.filter(pl.col(name) > 0)[c.CLICK] == 0
            fields["observed"] = "click" if share(unclicked) < 0.01 else "impression"
        objectives[name] = Objective(**fields)
    return objectives


def _liked_from(ratings: pl.Series) -> float:
    """Four stars of five, the better of two thumbs, and else seven tenths of the scale."""
    top = float(ratings.quantile(0.999, "higher"))  # type: ignore[arg-type]
    if ratings.n_unique() == 2 and top <= 1:
        return float(ratings.max())  # type: ignore[arg-type]
    scale = next((scale for scale in (1, 5, 10, 20, 100) if top <= scale), top)
    return min(4 if scale == 5 else round(0.7 * scale, 2), top)

import polars as pl

import watchnext


@watchnext.hide
def too_long_for_a_phone(pairs):
    return (pl.col("device") == "phone") & (pl.col("duration_seconds") > 600)


@watchnext.rerank
def favour_new_uploads(pairs):
    age = pairs["timestamp"] - pairs["published_at"]
    return pairs["score"] * (1 + 0.2 * (age.dt.total_hours() < 24))

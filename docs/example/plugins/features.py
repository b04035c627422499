import polars as pl

import watchnext


@watchnext.feature
def length_fit(pairs):
    """How much longer the video is than those that the user usually watches."""
    usual = pairs.past(pl.col("duration_seconds").median())
    return pairs["duration_seconds"] / usual


@watchnext.feature
def channel_skips_today(pairs):
    """How often the user has passed over this channel in the last day."""
    today = (pl.col("seconds_ago") < 86_400).sum()
    shown = pairs.past(today, of="impression", same="channel_id")
    return shown.cast(int) - pairs.past(today, of="watch", same="channel_id")

import polars as pl

import watchnext


@watchnext.source(size=20)
def new_from_liked_channels(videos):
    """The latest uploads of the channels whose videos the user has liked."""
    latest = videos.sort("published_at").group_by("channel_id").tail(5)
    latest = latest.select("channel_id", "item_id", score=pl.col("published_at").dt.epoch("s"))

    def nominate(requests):
        liked = requests.history("channel_id", of="liked").unique()
        return liked.join(latest, on="channel_id")

    return nominate

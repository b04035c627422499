import watchnext


@watchnext.gate
def no_channel_dominates(review):
    """No channel may take over a third of all places, unless the champion's does too."""
    share = largest_share(review.lists)
    limit = max(1 / 3, largest_share(review.champion.lists)) if review.champion else 1 / 3
    return share <= limit, f"the largest channel has {share:.0%} of places, of {limit:.0%} allowed"


def largest_share(lists):
    return lists["channel_id"].value_counts(normalize=True)["proportion"].max() or 0.0

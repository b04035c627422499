"""What teams call their columns and event types. Earlier spellings win over later ones."""

import re
from typing import Final

from watchnext.components.data import actions
from watchnext.components.data.schema import EVENT_TYPE, EVENT_VALUE, SESSION, Table, plain
from watchnext.core import columns as c
from watchnext.core.settings.data import Unit

_USER = "user_id user uid viewer_id viewer member_id customer_id profile_id account_id visitor_id"
_ITEM = (
    "item_id video_id movie_id content_id item video movie iid vid media_id asset_id post_id "
    "photo_id feed_id episode_id title_id article_id track_id product_id"
)
_FLAGS: Final = {
    c.CLICK: "click clicked clk",
    c.LIKE: "like liked thumbs_up upvote",
    c.SHARE: "share shared forward forwarded repost",
    c.DISMISS: "dismiss dismissed hate dislike disliked not_interested thumbs_down hide",
    "follow": "follow followed subscribe subscribed",
    "comment": "comment commented",
    "save": "save saved favorite favourite favorited bookmark collect",
    "long_view": "long_view",
    "complete": "complete completed finish finished",
    "skip": "skip skipped",
    "report": "report reported",
    "purchase": "purchase purchased",
}
FLAGS: Final = tuple(_FLAGS)
ENGAGEMENT: Final = (c.CLICK, c.WATCH_SECONDS, "long_view", "complete", "skip")
NEGATIVE: Final = (c.DISMISS, "skip", "report")

COLUMNS: Final[dict[Table, dict[str, str]]] = {
    "events": {
        c.USER: _USER,
        c.ITEM: _ITEM,
        c.TIME: "timestamp event_timestamp event_time event_ts time ts datetime date_time "
        "unix_timestamp occurred_at watched_at viewed_at played_at rated_at created_at "
        "started_at start_time event_date date",
        c.EVENT: "event_id event_uuid",
        c.REQUEST: "request_id req_id recommendation_id slate_id list_id impression_id",
        SESSION: "session_id session anonymous_id",
        c.POSITION: "position pos rank slot list_position",
        c.DEVICE: "device device_type platform",
        c.SURFACE: "surface tab placement page screen scene",
        c.REGION: "region country country_code geo market",
        c.CONTEXT_ITEM: "context_item_id context_video_id source_video_id seed_item_id",
        c.QUERY: "query search_query search_term",
        EVENT_TYPE: "event_type event_name action action_type interaction_type feedback_type "
        "behavior_type event interaction type",
        EVENT_VALUE: "event_value value",
        c.WATCH_SECONDS: "watch watch_time play_time watched play view_time watch_duration "
        "play_duration view_duration playing_time time_watched dwell_time dwell",
        c.RATING: "rating stars user_rating",
        **{
            name: " ".join(f"{p}{word}" for word in words.split() for p in ("", "is_", "has_"))
            for name, words in _FLAGS.items()
        },
    },
    "items": {
        c.ITEM: f"{_ITEM} id",
        c.VALID_FROM: "valid_from",
        c.CHANNEL: "channel_id author_id creator_id uploader_id publisher_id owner_id channel "
        "author creator uploader publisher",
        c.PUBLISHED: "published_at publish_time publish_date published upload_time upload_date "
        "upload_dt uploaded_at release_date released_at created_at creation_timestamp",
        c.DURATION: "duration video_duration length video_length runtime",
        c.TITLE: "title video_title movie_title name",
        c.TAGS: "tags tag genres genre topics keywords categories labels",
        c.EMBEDDING: "embedding content_embedding vector",
        c.AVAILABLE: "available is_available is_active active is_public",
    },
    "users": {c.USER: f"{_USER} id", c.VALID_FROM: "valid_from"},
}
EVENT_TYPES: Final = {
    actions.IMPRESSION: "impression impress shown show exposure expose served display",
    actions.SEARCH: "search",
    c.WATCH_SECONDS: "watch watched watch_time watch_seconds progress heartbeat",
    c.RATING: "rating rate rated",
    **_FLAGS,
    c.CLICK: "click clicked tap open play view start read",
}
INCREMENTAL: Final = ("updated_at", "loaded_at", "inserted_at", "ingested_at", "id", "rowid")
_UNITS: Final[dict[Unit, str]] = {
    "seconds": "s sec secs second seconds",
    "milliseconds": "ms msec millis milliseconds",
    "microseconds": "us usec micros microseconds",
    "nanoseconds": "ns nanos nanoseconds",
    "minutes": "min mins minutes",
    "hours": "hours",
}
_COUNTER = re.compile(
    r"(^|_)(count|counts|cnt|num|total|views|likes|dislikes|plays|clicks|shares|comments|votes|"
    r"watches|impressions|favorites|followers|subscribers|ratings|popularity|trending|ctr|avg|"
    r"average|mean)($|_(?!range))|^(rating|score|rank)$|(watch|play|view)_(time|duration|progress)"
    r"|_(rate|rating)$(?<!frame_rate)(?<!bit_rate)(?<!content_rating)(?<!age_rating)"
)
_CODE = re.compile(r"(^|_)(id|type|code|category|zip|onehot|cluster|segment|occupation|is)($|_)")


def split_unit(name: str) -> tuple[str, Unit | None]:
    """`play_time_ms` is (`play_time`, milliseconds), and so is `ms_play_time`."""
    words = [word for word in plain(name).split("_") if word not in ("in", "utc")]
    for unit, spellings in _UNITS.items():
        rest = [word for word in words if word not in spellings.split()]
        if rest and len(rest) < len(words):
            return "_".join(rest), unit
    return "_".join(words), None


def is_counter(name: str) -> bool:
    """Whether a column sums up how an item or user fared, which the past could not have known."""
    return bool(_COUNTER.search(plain(name)))


def is_code(name: str) -> bool:
    """Whether a column's numbers are labels rather than amounts."""
    return bool(_CODE.search(plain(name)))

"""The world as a platform would log it: ids, words and times in place of hidden traits."""

from collections.abc import Sequence
from datetime import UTC

import numpy as np
import polars as pl

from watchnext.components.simulation.population import (
    DEVICES,
    REGIONS,
    TOPICS,
    Array,
    Users,
    Videos,
)
from watchnext.components.simulation.rankers import Pages
from watchnext.components.simulation.settings import WorldSettings
from watchnext.core import columns as c
from watchnext.core.errors import DataError

DAY_US = 86_400_000_000

# A row for each dimension of taste. Its first word is the tag.
WORDS = np.array(
    [
        line.split()
        for line in (
            "cooking pasta baking curry grill noodles dessert",
            "football goals derby tactics penalty league keeper",
            "music guitar piano concert drums chorus remix",
            "gaming speedrun boss quest arcade strategy console",
            "science physics planets chemistry fossils neurons climate",
            "travel island hiking railway hostel coast market",
            "comedy sketch standup parody bloopers improv satire",
            "news election economy summit court budget debate",
            "fitness yoga running weights stretch cardio rowing",
            "cars engine rally restoration electric trucks garage",
            "crafts woodwork knitting pottery origami sewing welding",
            "animals puppies kittens parrots horses whales safari",
            "history empire castles voyages revolution ruins archives",
            "film trailer director scenes animation classics sequel",
            "gardening roses compost orchard seeds bonsai harvest",
            "coding python compilers databases linux robots algorithms",
        )
    ]
)
PLAIN = np.array(["guide", "explained", "highlights", "review", "diary", "basics", "live"])
LURID = np.array(["shocking", "unbelievable", "exposed", "insane"])


def ids(prefix: str, index: Array) -> pl.Series:
    """Null where the index is -1."""
    number = pl.lit(pl.Series(index))
    return pl.select(pl.when(number >= 0).then(prefix + number.cast(pl.String))).to_series()


def indices(prefix: str, values: pl.Series, count: int) -> Array:
    """The inverse of `ids`."""
    index = values.str.extract(f"^{prefix}(0|[1-9][0-9]{{0,9}})$").cast(pl.Int64)
    unknown = values.filter(values.is_not_null() & (index.is_null() | (index >= count)))
    if len(unknown):
        raise DataError(
            f"The simulated world has no id {unknown[0]!r}. Use a model that was trained on "
            "this world's logs."
        )
    return index.fill_null(-1).to_numpy()


def names(choices: Sequence[str], index: Array) -> pl.Series:
    return pl.Series(choices).gather(index)


def times(settings: WorldSettings, day: Array) -> pl.Series:
    offsets = pl.Series((day * DAY_US).round().astype(np.int64)).cast(pl.Duration("us"))
    return pl.select(pl.lit(settings.start.astimezone(UTC)) + offsets).to_series()


def days(settings: WorldSettings, stamps: pl.Series) -> Array:
    elapsed: Array = stamps.dt.epoch("us").to_numpy() - settings.start.timestamp() * 1e6
    return elapsed / DAY_US


def users_table(users: Users) -> pl.DataFrame:
    return pl.DataFrame(
        {
            c.USER: ids("u", np.arange(len(users.age))),
            "age": users.age,
            "home_region": names(REGIONS, users.region),
        }
    )


def items_table(settings: WorldSettings, videos: Videos, rows: Array) -> pl.DataFrame:
    table = pl.DataFrame(
        {c.ITEM: ids("v", rows), c.PUBLISHED: times(settings, videos.published[rows])}
    )
    if settings.content:
        subject = videos.subject[rows, : settings.taste_groups or TOPICS]
        main, second = np.argsort(-subject, axis=1)[:, :2].T
        pick = videos.wording[rows].T
        # Titles hint at clickbait without giving it away.
        lurid = pick[3] % 100 < np.where(videos.clickbait[rows], 60, 4)
        ending = np.where(lurid, LURID[pick[2] % len(LURID)], PLAIN[pick[2] % len(PLAIN)])
        word = _word(main, pick[0])
        table = table.with_columns(
            ids("c", videos.channel[rows]).alias(c.CHANNEL),
            pl.Series(c.DURATION, videos.duration[rows]),
            _joined(" ", word, _word(second, pick[1]), ending).alias(c.TITLE),
            _joined("|", WORDS[main, 0], word).alias(c.TAGS),
        )
    if settings.embeddings:
        vectors = pl.Series(c.EMBEDDING, videos.content[rows])
        table = table.with_columns(vectors.cast(pl.List(pl.Float32)))
    return table


def pages_table(settings: WorldSettings, users: Users, pages: Pages, label: str) -> pl.DataFrame:
    return pl.DataFrame(
        {
            c.REQUEST: ids(f"r{label}-", np.arange(len(pages))),
            c.USER: ids("u", pages.user),
            c.TIME: times(settings, pages.day),
            c.DEVICE: names(DEVICES, pages.device),
            c.SURFACE: names(("home", "up_next"), (pages.context >= 0).astype(np.int64)),
            c.REGION: names(REGIONS, users.region[pages.user]),
            c.CONTEXT_ITEM: ids("v", pages.context),
        }
    )


def queries(settings: WorldSettings, taste: Array, rng: np.random.Generator) -> pl.Expr:
    """Two words on a topic, most often one that the user cares for."""
    keenness = 5 * taste[:, : settings.taste_groups or TOPICS]
    topic = np.argmax(keenness + rng.gumbel(size=keenness.shape), axis=1)
    first, step = rng.integers(1, WORDS.shape[1] - 1, size=(2, len(topic)))
    return _joined(" ", _word(topic, first), _word(topic, first + step))


def _word(topic: Array, pick: Array) -> Array:
    words: Array = WORDS[topic, 1 + pick % (WORDS.shape[1] - 1)]
    return words


def _joined(separator: str, *parts: Array) -> pl.Expr:
    return pl.concat_str([pl.Series(part, dtype=pl.String) for part in parts], separator=separator)

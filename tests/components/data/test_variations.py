"""An ordinary export gives the same lake as the clean file."""

import gzip
from datetime import UTC, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.lake import Lake
from watchnext.core.errors import DataError

TIME, CLICK, WATCH = pl.col("timestamp"), pl.col("click"), pl.col("watch_seconds")


def times(form, zone="UTC"):
    return lambda log: log.with_columns(TIME.dt.convert_time_zone(zone).dt.to_string(form))


def flags(no, yes):
    return lambda log: log.with_columns(pl.col("click", "like").replace_strict({0: no, 1: yes}))


def epoch(unit):
    return lambda log: log.with_columns(TIME.dt.epoch(unit))


def renamed(**names):
    return lambda log: log.rename(names)


FORMS = {
    "tsv": ("tsv", lambda log: log),
    "gzipped csv": ("csv.gz", lambda log: gzip.compress(log.write_csv().encode())),
    "gzipped tsv": ("tsv.gz", lambda log: gzip.compress(log.write_csv(separator="\t").encode())),
    "parquet": ("parquet", lambda log: log),
    "json lines": ("jsonl", lambda log: log),
    "gzipped json lines": ("jsonl.gz", lambda log: gzip.compress(log.write_ndjson().encode())),
    "semicolons and decimal commas": (
        "csv",
        lambda log: log.write_csv(separator=";", decimal_comma=True),
    ),
    "quoted decimal commas": ("csv", lambda log: log.write_csv(decimal_comma=True)),
    "byte-order mark": ("csv", lambda log: log.write_csv(include_bom=True)),
    "crlf": ("csv", lambda log: log.write_csv(line_terminator="\r\n")),
    "everything quoted": ("csv", lambda log: log.write_csv(quote_style="always")),
    "header case and spaces": (
        "csv",
        lambda log: log.rename(lambda n: f" {n.title().replace('_', ' ')} "),
    ),
    "title above the header": ("csv", lambda log: 'Watch log, "March\n\n' + log.write_csv()),
    "empty rows": ("csv", lambda log: log.write_csv().replace("\n", "\n\n,,,,,,,\n", 9)),
    "repeated header": ("csv", lambda log: log[:9].write_csv() + log[9:].write_csv()),
    "quoted line breaks": ("csv", lambda log: log.with_columns(note=pl.lit('a,\n"b"\n'))),
    "true and false": ("csv", flags("FALSE", "True")),
    "yes and no": ("csv", flags("no", "Yes")),
    "booleans": ("parquet", flags(False, True)),
    "epoch seconds": ("csv", epoch("s")),
    "epoch milliseconds": ("csv", epoch("ms")),
    "epoch microseconds": ("parquet", epoch("us")),
    "epoch nanoseconds": ("jsonl", epoch("ns")),
    "epoch floats": ("csv", lambda log: log.with_columns(TIME.dt.epoch("ms") / 1000)),
    "iso with an offset": ("csv", times("%Y-%m-%dT%H:%M:%S%:z", "Asia/Kolkata")),
    "iso with no offset": ("csv", times("%Y-%m-%d %H:%M:%S")),
    "iso with a zone name": ("csv", times("%Y-%m-%d %H:%M:%S%.3f UTC")),
    "digits alone": ("csv", times("%Y%m%d%H%M%S")),
    "month names": ("csv", times("%b %-d, %Y %-I:%M:%S %p")),
    "day first, proved by a 13th": ("csv", times("%d.%m.%Y %H:%M:%S")),
    "month first, proved by a 13th": ("csv", times("%-m/%-d/%Y %H:%M:%S")),
    "zoned parquet": (
        "parquet",
        lambda log: log.with_columns(TIME.dt.convert_time_zone("Asia/Tokyo")),
    ),
    "milliseconds by name": (
        "csv",
        lambda log: log.with_columns(WATCH * 1000).rename({"watch_seconds": "playTimeMs"}),
    ),
    "milliseconds by size": (
        "csv",
        lambda log: log.with_columns(WATCH * 1000).rename({"watch_seconds": "watch_time"}),
    ),
    "positions from 0": ("csv", lambda log: log.with_columns(pl.col("position") - 1)),
    "integer ids": ("parquet", lambda log: log.cast({"item_id": pl.Int64})),
    "whole float ids": ("parquet", lambda log: log.cast({"item_id": pl.Float64})),
    "whole float ids as text": ("csv", lambda log: log.cast({"item_id": pl.Float64})),
    "other usual names": ("csv", renamed(user_id="viewerId", item_id="VIDEO_ID", click="clicked")),
}


@pytest.fixture(scope="module")
def clean(lake_of, make_log):
    return lake_of(make_log()).events()


def test_the_clean_file_comes_back_as_written(clean, make_log):
    assert_frame_equal(clean.select(make_log().columns), make_log(), check_dtypes=False)


@pytest.mark.parametrize("form", FORMS)
def test_an_ordinary_export_gives_the_clean_lake(form, clean, lake_of, make_log):
    suffix, change = FORMS[form]
    lake = lake_of(change(make_log()), suffix=suffix)
    assert_frame_equal(lake.events(), clean)
    assert lake.batches()[0].rejected == 0


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        (times("%Y-%m-%d %H:%M:%S", "America/Chicago"), "time_zone=America/Chicago"),
        (times("%d/%m/%y %Hh%Mm%S"), "time_format=%d/%m/%y %Hh%Mm%S"),
        (flags("skipped", "played"), "values={click: &v {skipped: 0, Played: 1}, like: *v}"),
        (renamed(user_id="who"), "columns.user_id=who"),
    ],
)
def test_a_setting_settles_what_the_file_cannot_say(change, setting, clean, lake_of, make_log):
    lake = lake_of(change(make_log()), overrides=[f"data.events.{setting}"])
    assert_frame_equal(lake.events(), clean)


@pytest.mark.parametrize("pattern", ["logs", "logs/**/part-*"])
def test_a_folder_or_glob_of_mixed_files_is_one_log(pattern, clean, tmp_path, make_log, write, add):
    log = make_log()
    write(tmp_path / "logs/a/part-1.csv", log[:20])
    write(tmp_path / "logs/b/part-2.parquet", log[20:40].cast({"item_id": pl.Int32}))
    write(tmp_path / "logs/b/part-3.jsonl", log[40:])
    write(tmp_path / "logs/b/part-4.csv", "")
    write(tmp_path / "logs/_temporary/unfinished.csv", "user_id,it")
    workspace = init_workspace(tmp_path, tmp_path / pattern).workspace
    add(workspace)
    assert_frame_equal(Lake(workspace).events(), clean)


def test_a_file_with_no_header_is_read_through_the_settings_that_init_writes(lake_of, make_log):
    log = make_log().select("user_id", "item_id", rating="position", timestamp=TIME.dt.epoch("s"))
    text = log.write_csv(include_header=False).replace(",", "::")
    lake = lake_of(text, '1::Léon: "The" Professional, 2::Crime|Drama\n', suffix="dat")
    assert_frame_equal(lake.events(), lake_of(log).events())
    assert lake.items().select("title", "tags").row(0) == (
        'Léon: "The" Professional, 2',
        ["Crime", "Drama"],
    )


def test_day_and_month_are_never_guessed(lake_of, make_log):
    log = make_log(days=2)
    text = times("%d/%m/%Y %H:%M:%S")(log)
    with pytest.raises(DataError, match="11/03/2024.*date_order=day_first"):
        lake_of(text)
    settled = lake_of(text, overrides=["data.events.date_order=day_first"])
    assert_frame_equal(settled.events(), lake_of(log).events())


def test_a_comma_that_could_mark_thousands_or_decimals_is_not_guessed(lake_of):
    text = "user_id;item_id;timestamp;watch_seconds\n1;2;2024-01-01;1,250\n1;3;2024-01-02;7\n"
    with pytest.raises(DataError, match="1,250.*decimal=,.*thousands=,"):
        lake_of(text)
    for setting, seconds in (("decimal=,", 1.25), ("thousands=,", 1250)):
        lake = lake_of(text, overrides=[f"data.events.{setting}"])
        assert lake.events()["watch_seconds"].to_list() == [seconds, 7]


IDS = [
    "007",
    "7",
    "9223372036854775807",
    "9223372036854775806",
    "动画",
    "видео",
    "NA",
    "1e5",
    "1.5",
]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_ids_and_titles_come_back_exactly_as_written(suffix, lake_of):
    events = pl.DataFrame({"user_id": IDS, "item_id": IDS, "timestamp": 1_700_000_000})
    items = pl.DataFrame({"item_id": IDS, "title": [f'"{name}",\nفيلم' for name in IDS]})
    lake = lake_of(events, items, suffix=suffix)
    assert lake.events()["user_id"].to_list() == sorted(IDS)
    assert_frame_equal(lake.items().select(items.columns), items.sort("item_id"))


def test_nan_as_python_writes_it_is_unknown(lake_of):
    row = '{"user_id": "a", "item_id": "%s", "timestamp": 1700000000, "rating": %s}\n'
    lake = lake_of(row % ("x", "NaN") + row % ("y", 4), suffix="jsonl")
    assert lake.events()["rating"].to_list() == [None, 4]


def test_json_integers_keep_all_their_digits_beside_floats(lake_of):
    row = '{"user_id": %s, "item_id": 1, "timestamp": 1700000000}\n'
    lake = lake_of(row % 9223372036854775807 + row % 2.0, suffix="jsonl")
    assert lake.events()["user_id"].to_list() == ["2", "9223372036854775807"]


@pytest.mark.parametrize(("suffix", "rounded"), [("parquet", 2.0**60), ("csv", "1.15292E+18")])
def test_an_id_that_lost_digits_is_refused(suffix, rounded, lake_of):
    events = pl.DataFrame({"user_id": [rounded], "item_id": "a", "timestamp": 1_700_000_000})
    with pytest.raises(DataError, match="rounded number"):
        lake_of(events, suffix=suffix)


@pytest.mark.parametrize(
    "tags", ["rock|hip hop", "rock, hip hop", "rock;hip hop", '["rock", "hip hop"]',
             "['rock', 'hip hop']", '{rock,"hip hop"}', ["rock", "hip hop"]],
)  # fmt: skip
def test_tags_are_read_from_any_usual_list(tags, lake_of, make_log):
    items = pl.DataFrame({"item_id": [1], "tags": [tags]})
    assert lake_of(make_log(), items, suffix="parquet").items()["tags"].to_list() == [
        ["rock", "hip hop"]
    ]


@pytest.mark.parametrize("duration", ["3723", "1:02:03", "PT1H2M3S"])
def test_a_catalogue_is_typed(duration, lake_of, make_log):
    items = (
        "id\tname\tlength\tembedding\tactive\tpublished\tprice\n"
        f'1\t12" single\t{duration}\t[0.5, -1]\tyes\t-86400000\t1,200.5\n'
    )
    assert lake_of(make_log(), items, suffix="tsv").items().drop("valid_from").to_dicts() == [
        {
            "item_id": "1",
            "title": '12" single',
            "duration_seconds": 3723,
            "embedding": [0.5, -1],
            "available": True,
            "published_at": datetime(1967, 4, 7, tzinfo=UTC),
            "price": 1200.5,
        }
    ]


@pytest.mark.parametrize("with_requests", [True, False])
def test_a_row_per_action_gives_the_lake_of_a_row_per_impression(with_requests, lake_of, make_log):
    log = make_log().with_columns(pl.when(CLICK == 1).then(WATCH).name.keep())
    key = ["user_id", "item_id"]
    if with_requests:
        log, key = log.with_row_index("request_id"), [*key, "request_id"]

    def action(name, rows, delay, **more):
        later = TIME + pl.duration(seconds=delay)
        return log.filter(rows).select(*key, later, event_type=pl.lit(name), **more)

    actions = [
        action("like", pl.col("like") == 1, 9),
        action("Impression", True, 0, position="position", device="device"),
        action("click", CLICK == 1, 1),
        action("watch", CLICK == 1, 2, value=WATCH / 2),
        action("watch", CLICK == 1, 5, value=WATCH),
        action("buffering", True, 3),
    ]
    events = lake_of(pl.concat(actions, how="diagonal")).events()
    expected = lake_of(log).events()
    arrivals = pl.selectors.ends_with("__at")
    assert_frame_equal(events.drop(arrivals), expected.drop(arrivals))
    liked = events.filter(like=1)
    assert set((liked["like__at"] - liked["timestamp"]).dt.total_seconds()) == {9}


def test_actions_with_no_impressions_are_a_log_of_watches(lake_of):
    lake = lake_of(
        "user,video,time,action\n"
        "a,1,2024-01-01 10:00,play\na,1,2024-01-01 10:05,like\na,1,2024-01-02 10:00,play\n"
    )
    assert "click" not in lake.events()
    assert lake.events()["like"].to_list() == [1, 0]


def test_a_row_of_totals_is_set_aside_and_a_video_called_total_is_not(lake_of, make_log):
    items = "item_id,title,duration_seconds\ntotal,Eclipse,60\nv1,Cats,30\nGrand Total,,90\n"
    lake = lake_of(make_log(), items)
    assert lake.items()["item_id"].to_list() == ["total", "v1"]
    assert "row of totals" in (lake.folder(1) / "rejected.csv").read_text()


def test_a_column_of_ids_that_is_empty_is_named(lake_of, make_log):
    with pytest.raises(DataError, match="the column user_id is empty in every row"):
        lake_of(make_log().with_columns(user_id=pl.lit(None, pl.String)))

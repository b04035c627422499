import re

import polars as pl
import pytest

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.lake import Lake
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.workspace import Workspace


def test_kuairand_is_mapped_and_ingested_as_it_is(real_data, tmp_path, add):
    files = ["log_standard", "video_features_basic_pure", "user_features_pure"]
    found = init_workspace(tmp_path, *(real_data / f"kuairand-pure/{name}.csv" for name in files))
    objectives = found.workspace.settings.objectives
    assert set(objectives) == {
        "click", "watch_seconds", "like", "share", "dismiss", "follow", "comment", "long_view",
    }  # fmt: skip
    assert (objectives["dismiss"].negative, objectives["dismiss"].observed) == (True, "impression")
    assert (objectives["long_view"].role, objectives["long_view"].observed) == (
        "engagement",
        "click",
    )
    assert {"profile_stay_time", "is_profile_enter"} <= found.ignored["events"].keys()
    assert add(found.workspace).rejected == 0
    lake = Lake(found.workspace)
    assert lake.events().height == 180_129
    assert lake.events().select("user_id", "surface", "watch_seconds").row(0) == pytest.approx(
        ("712", "1", 61.802)
    )
    assert lake.items().select("duration_seconds", "tags").row(0) == (87.433, ["39"])
    assert lake.users().height == 27_285


@pytest.mark.parametrize(
    ("name", "suffix", "separator", "liked_from"),
    [("ml-latest-small", "csv", ",", 4), ("movietweetings", "dat", "::", 7)],
)
def test_real_ratings_keep_their_ids(name, suffix, separator, liked_from, real_data, tmp_path, add):
    ratings, movies = (real_data / name / f"{table}.{suffix}" for table in ("ratings", "movies"))
    workspace = init_workspace(tmp_path, ratings, movies).workspace
    assert workspace.settings.objectives["rating"].liked_from == liked_from
    add(workspace)
    written = [line.split(separator)[:2] for line in ratings.read_text().splitlines()]
    stored = Lake(workspace).events().select("user_id", "item_id").rows()
    assert sorted(stored) == sorted(tuple(pair) for pair in written if pair[0] != "userId")


@pytest.mark.parametrize(
    ("ratings", "liked_from"), [([1, 2, 5], 4), ([0, 6, 9], 7), ([5, 95, 50], 70), ([-1, 1, 1], 1)]
)
def test_what_counts_as_liked_follows_the_scale(ratings, liked_from, lake_of, make_log):
    log = make_log(3).select("user_id", "item_id", "timestamp", rating=pl.Series(ratings))
    objective = lake_of(log, ingest=False).workspace.settings.objectives["rating"]
    assert (objective.kind, objective.liked_from) == ("regression", liked_from)


def test_an_objective_is_observed_after_a_click_only_if_it_never_comes_without(lake_of, make_log):
    log = make_log().with_columns(dislike=1 - pl.col("click"), share=0)
    objectives = lake_of(log, ingest=False).workspace.settings.objectives
    assert {name: objective.observed for name, objective in objectives.items()} == {
        "click": "impression", "watch_seconds": "click", "like": "click", "dismiss": "impression",
    }  # fmt: skip


def test_a_log_of_watches_has_no_objectives_even_with_one_user_and_item(lake_of):
    lake = lake_of("user_id,item_id,timestamp\nann,intro,1\nann,intro,2\n")
    assert lake.workspace.settings.objectives == {}
    assert lake.events().shape == (2, 3)


def test_counters_and_outcomes_never_become_features(tmp_path, make_log, write, add):
    log = make_log().with_columns(completion_ratio=pl.col("watch_seconds") / 100)
    items = "item_id,view_count,likes,avg_rating,language,content_rating\n1,5,1,4.5,en,PG\n"
    found = init_workspace(
        tmp_path, write(tmp_path / "e.csv", log), write(tmp_path / "i.csv", items)
    )
    add(found.workspace)
    assert "completion_ratio" not in Lake(found.workspace).events()
    assert Lake(found.workspace).items().columns[2:] == ["language", "content_rating"]
    assert "leak" in found.ignored["items"]["view_count"]


def test_one_dirty_cell_does_not_make_a_number_a_category(lake_of, make_log):
    items = pl.DataFrame({"item_id": range(60), "price": ["ask us", *map(str, range(59))]})
    lake = lake_of(make_log(), items)
    assert (lake.items()["price"].max(), lake.batches()[0].rejected) == (58, 1)


def test_any_column_can_be_named_as_an_objective(lake_of, make_log):
    log = make_log().with_columns(tipped=pl.col("like"))
    lake = lake_of(log, overrides=["objectives.tipped.weight=2"])
    assert lake.workspace.settings.objectives["tipped"].weight == 2
    assert lake.events()["tipped"].to_list() == log["like"].to_list()


def test_a_session_stands_in_for_a_missing_user(lake_of):
    rows = ",1,1700000000,s1\nann,1,1700000001,s2\n"
    both = lake_of("user_id,item_id,timestamp,session_id\n" + rows)
    assert both.events()["user_id"].to_list() == ["session:s1", "ann"]
    alone = lake_of("note,item_id,timestamp,session_id\n" + rows)
    assert alone.events()["user_id"].to_list() == ["s1", "s2"]


def test_one_stray_zero_does_not_shift_every_position(lake_of, make_log):
    log = make_log()
    lake = lake_of(log.write_csv() + "a,1,1700000000,0,tv,0,0,0\n")
    assert lake.events()["position"].to_list() == log["position"].to_list()


def test_a_search_needs_no_item(lake_of):
    lake = lake_of("user_id,item_id,timestamp,query\na,,1,cats\na,,1,dogs\na,5,2,\n")
    assert lake.events().select("item_id", "query").rows() == [
        (None, "cats"), (None, "dogs"), ("5", None),
    ]  # fmt: skip


HEADER = "user_id,item_id,timestamp"


@pytest.mark.parametrize(
    ("events", "items", "message"),
    [
        ("", None, "events.csv is empty"),
        (f"{HEADER}\n", None, "no rows"),
        (f"{HEADER}\ra,1,1\r", None, "carriage return"),
        (f"{HEADER},click\na,1,1700000000,0\n", None, "no clicks"),
        ("who,item_id,timestamp\na,1,1\n", None, "no column for user_id among: who, item_id"),
        (f"{HEADER},user_id\na,1,1,b\n", None, "two columns called user_id"),
        (f"{HEADER}\na,1,soon\n", None, "Line 2: timestamp.*'soon' is not a time"),
        (f"{HEADER}\na,1,2999-01-01\n", None, "in the future"),
        ("user_id,item_id,time\na,1,35\n", None, "too small to be recent times"),
        (f"{HEADER},watch_time\na,1,1,15000\n", None, "units.watch_seconds=milliseconds"),
        (f"{HEADER}\na,1,45361.5\n", None, "spreadsheet"),
        (f"{HEADER}\né,1,1\n".encode("latin-1"), None, "UTF-8"),
        (f'{HEADER}\na,"1,1\nb,2,2\n', None, "quoted: false"),
        (f"{HEADER},event_type\na,1,1,x\na,2,2,y\n", None, "event_types.TYPE=click"),
        (f"{HEADER}\na,1,1\n", "item_id,available\n1,no\n", "no item is available"),
    ],
)
def test_unusable_input_gets_its_cause_and_writes_nothing(events, items, message, tmp_path, write):
    paths = write(tmp_path / "events.csv", events), items and write(tmp_path / "items.csv", items)
    with pytest.raises(DataError, match=message):
        init_workspace(tmp_path / "new", *paths)
    assert not (tmp_path / "new").exists()


def test_settings_are_replaced_only_on_request(tmp_path, make_log, write):
    events, settings = write(tmp_path / "e.csv", make_log()), tmp_path / "watchnext.yaml"
    settings.write_text("# mine")
    with pytest.raises(SettingsError, match="--force"):
        init_workspace(tmp_path, events)
    assert settings.read_text() == "# mine"
    assert (
        init_workspace(tmp_path, events, force=True).workspace.settings.data.events.path == "e.csv"
    )
    assert (tmp_path / "mlflow.yaml").is_file()


def test_uncommenting_every_offered_setting_changes_nothing(lake_of, make_log):
    workspace = lake_of(make_log(), ingest=False).workspace
    path = workspace.root / "watchnext.yaml"
    head, _, tail = path.read_text().partition("# What the ranker")
    tail = tail[tail.index("objectives:") :]
    text, count = re.subn(r"(?m)^( *)# ( *(- |[a-z_]+:( |$)))", r"\1\2", head + tail)
    path.write_text(text)
    assert count > 20
    assert Workspace.open(workspace.root).settings == workspace.settings


def test_a_header_cannot_write_settings(lake_of, make_log):
    log = make_log().with_columns(pl.lit(1).alias("x\u2028training: {seed: 9}\x85"))
    assert lake_of(log, ingest=False).workspace.settings.training.seed == 0

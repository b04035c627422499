import polars as pl
import pytest

from watchnext.components.data import drift
from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, describe, stage, validate
from watchnext.components.data.lake import Lake
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.workspace import Workspace

ITEMS = pl.DataFrame({"item_id": range(1, 31), "duration_seconds": range(60, 90)})


@pytest.fixture(scope="module")
def history(lake_of, make_log):
    return lake_of(make_log(3500, days=7, users=400), ITEMS)


@pytest.fixture(scope="module")
def next_day(make_log):
    return lambda rows=500, **more: make_log(rows, 1, first_day=7, seed=1, users=400, **more)


def breaches(lake, staged):
    profiles = [batch.profile for batch in lake.batches()]
    return [
        bound.name
        for bound in drift.bounds(describe(staged).profile, profiles, 200)
        if bound.blocks
        and (bound.value < (bound.low or 0) or bound.high is not None and bound.value > bound.high)
    ]


@pytest.mark.parametrize(
    ("change", "breach"),
    [
        (pl.col("watch_seconds") * 1000, "watch_seconds_median"),
        (pl.col("watch_seconds") / 60, "watch_seconds_median"),
        (pl.col("position") + 1, "first_position"),
        (pl.col("like") * 0, "like_rate"),
        (pl.lit(1).alias("click"), "click_rate"),
        (pl.lit(None).alias("device"), "device_empty"),
        (("v" + pl.col("item_id")).alias("item_id"), "uncatalogued_items"),
        (("u" + pl.col("user_id")).alias("user_id"), "user_id_known"),
    ],
)
def test_a_broken_export_stands_out_from_history(
    change, breach, history, next_day, write, tmp_path
):
    staged = stage(history.workspace, write(tmp_path / "e.csv", next_day().with_columns(change)))
    assert breaches(history, staged) == [breach]


def test_a_flood_or_a_new_unit_of_duration_stands_out(history, next_day, write, tmp_path):
    items = write(tmp_path / "i.csv", ITEMS.with_columns(pl.col("duration_seconds") * 1000))
    staged = stage(history.workspace, write(tmp_path / "e.csv", next_day(9000)), items)
    assert set(breaches(history, staged)) == {"busiest_day", "duration_seconds_median"}


@pytest.mark.parametrize(("rows", "click_rate"), [(1500, 0.6), (210, 0.25), (30, 1), (1, 0)])
def test_weekly_swings_and_small_batches_pass(rows, click_rate, history, next_day, write, tmp_path):
    path = write(tmp_path / "e.csv", next_day(rows, click_rate=click_rate))
    assert breaches(history, stage(history.workspace, path)) == []


@pytest.mark.parametrize(
    ("events", "items"),
    [
        ("kuairand-pure/log_standard.csv", "kuairand-pure/video_features_basic_pure.csv"),
        ("ml-latest-small/ratings.csv", "ml-latest-small/movies.csv"),
        ("movietweetings/ratings.dat", None),
    ],
)
def test_a_real_log_split_in_time_passes(events, items, real_data, tmp_path, write):
    workspace = init_workspace(tmp_path, real_data / events, items and real_data / items).workspace
    lines = (real_data / events).read_text().splitlines(keepends=True)
    header = [] if events.endswith(".dat") else [lines.pop(0)]
    column = 4 if "kuairand" in events else 3
    lines.sort(key=lambda line: int(line.replace("::", ",").split(",")[column]))
    cuts = [int(len(lines) * share) for share in (0, 0.6, 0.61, 0.8, 1)]
    for start, end in zip(cuts, cuts[1:], strict=False):
        staged = stage(workspace, write(tmp_path / "part.csv", "".join(header + lines[start:end])))
        assert breaches(Lake(workspace), staged) == []
        commit(workspace, staged)


def test_a_refused_batch_changes_nothing_and_once_accepted_sets_the_level(
    lake_of, make_log, write, tmp_path
):
    def in_minutes(day):
        log = make_log(300, 1, first_day=day).with_columns(pl.col("watch_seconds") / 60)
        return stage(lake.workspace, write(tmp_path / "e.csv", log))

    lake = lake_of(make_log(300, 1))
    before, staged = lake.fingerprint(), in_minutes(1)
    with pytest.raises(DataError, match=r"(?s)median of watch_seconds.*index.html.*--accept"):
        validate(lake.workspace, staged)
    assert lake.fingerprint() == before
    report = validate(lake.workspace, staged, accept=True)
    pages = "".join(page.read_text() for page in report.parent.rglob("*.html"))
    assert "has its unit or scale changed" in pages
    assert "web-assets" not in pages
    commit(lake.workspace, staged)
    assert validate(lake.workspace, in_minutes(2)).is_file()


def test_a_thin_day_warns_but_passes(history, next_day, write, tmp_path, caplog):
    validate(history.workspace, stage(history.workspace, write(tmp_path / "e.csv", next_day(9))))
    assert "events a day" in caplog.text


def test_too_many_bad_rows_refuse_the_whole_batch(history, next_day, write, tmp_path):
    path = write(tmp_path / "e.csv", next_day(100).write_csv() + "a,1,never,1,tv,0,0,0\n" * 3)
    with pytest.raises(DataError, match=r"(?s)max_bad_share.*e.csv, line 102: .*'never'"):
        validate(history.workspace, stage(history.workspace, path))
    assert pl.read_csv(history.reports / "rejected.csv").height == 3


def test_a_catalogue_that_matches_no_event_is_refused(lake_of, make_log):
    workspace = lake_of(make_log(200), "item_id\nv1\n", ingest=False).workspace
    with pytest.raises(DataError, match="do the ids match"):
        validate(workspace, stage(workspace))


def test_a_team_s_own_expectations_are_checked_without_copying_rows(
    history, next_day, write, tmp_path
):
    def expecting(kind, kwargs):
        setting = f"data.checks.expectations=[{{type: expect_column_{kind}, kwargs: {kwargs}}}]"
        return Workspace.open(history.workspace.root, [setting])

    log = next_day(9).with_columns(device=pl.lit("<script>fridge</script>"))
    staged = stage(history.workspace, write(tmp_path / "e.csv", log))
    with pytest.raises(DataError, match="9 values do not meet it"):
        validate(expecting("values_to_be_in_set", "{column: device, value_set: [tv]}"), staged)
    assert not any("fridge" in page.read_text() for page in history.reports.rglob("*.html"))
    with pytest.raises(DataError, match="fridge"):
        validate(
            expecting("most_common_value_to_be_in_set", "{column: device, value_set: [tv]}"), staged
        )
    assert not any("fridge" in page.read_text() for page in history.reports.rglob("*.html"))
    with pytest.raises(DataError, match="could not be run"):
        validate(expecting("values_to_not_be_null", "{column: region}"), staged)
    with pytest.raises(SettingsError, match="expectations.0"):
        validate(expecting("to_be_nice", "{}"), staged)

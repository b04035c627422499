import polars as pl
import pytest
from typer.testing import CliRunner

from watchnext.cli.__main__ import run  # noqa: F401  (registers the commands)
from watchnext.cli.app import app
from watchnext.core.errors import WatchnextError


def simulate(folder, *options):
    return CliRunner().invoke(app, ["simulate", "-o", folder, *options], catch_exceptions=False)


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_resuming_gives_the_files_of_one_longer_run(tmp_path, format):
    world = ["--users", "100", "--format", format]
    assert "watchnext init --events" in simulate(tmp_path / "a", *world, "--days", "3").output
    simulate(tmp_path / "b", *world, "--days", "2")
    simulate(tmp_path / "b", "--resume")
    read = pl.read_csv if format == "csv" else pl.read_parquet
    for name in (f"events.{format}", f"items.{format}"):
        assert read(tmp_path / "a" / name).equals(read(tmp_path / "b" / name))


def test_a_settings_file_shapes_the_world(tmp_path):
    (tmp_path / "world.yaml").write_text("{videos: 50, uploads_per_day: 0}")
    result = simulate(tmp_path, "--settings", tmp_path / "world.yaml", "--users", "20")
    assert "20 users and 50 videos" in result.output


def test_existing_logs_are_never_overwritten(tmp_path):
    (tmp_path / "events.parquet").write_text("ours")
    with pytest.raises(WatchnextError, match="exists already"):
        simulate(tmp_path)
    assert (tmp_path / "events.parquet").read_text() == "ours"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--resume"], "no simulated world"),
        (["--resume", "--users", "5"], "keeps its settings"),
        (["--users", "100000", "--days", "3000"], "fewer users"),
    ],
)
def test_what_cannot_be_simulated_is_refused(tmp_path, options, cause):
    with pytest.raises(WatchnextError, match=cause):
        simulate(tmp_path, *options)
    assert list(tmp_path.iterdir()) == []

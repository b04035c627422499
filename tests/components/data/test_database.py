import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import polars as pl
import pytest
import sqlalchemy as sql
from polars.testing import assert_frame_equal

from watchnext.components.data import database
from watchnext.components.data.infer import init_workspace
from watchnext.components.data.lake import Lake
from watchnext.core.errors import DataError, SettingsError

QUERY = "data.events.query=SELECT * FROM log WHERE device NOT LIKE '%:x%';"


@pytest.fixture(scope="module")
def postgres():
    pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if not initdb:
        pytest.skip("PostgreSQL's initdb is not installed")
    programs = Path(initdb).resolve().parent
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=app", "--auth=trust", "--no-sync", "--encoding=UTF8")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -F -c timezone=Asia/Tokyo"
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", options)
        yield f"postgresql://app@127.0.0.1:{port}/postgres"
        run("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture(params=["sqlite", "postgres"])
def table(request, tmp_path):
    """The URL of a database with an empty table `log`, and a function that adds rows to it."""
    sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/app.db" if sqlite else request.getfixturevalue("postgres")
    engine = sql.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    kinds = {
        "id": sql.BigInteger,
        "user_id": sql.Text,
        "item_id": sql.BigInteger,
        "timestamp": sql.DateTime(timezone=True),
        "position": sql.Integer,
        "device": sql.Text,
        "click": sql.Boolean,
        "watch_seconds": sql.Numeric(9, 2, asdecimal=False),
        "like": sql.Integer,
    }
    log = sql.Table("log", sql.MetaData(), *(sql.Column(*pair) for pair in kinds.items()))
    log.drop(engine, checkfirst=True)
    log.create(engine)

    def insert(rows):
        with engine.begin() as connection:
            connection.execute(log.insert(), rows.cast({"item_id": int, "click": bool}).to_dicts())

    yield url, insert
    engine.dispose()


@pytest.fixture(autouse=True)
def small_overlap(monkeypatch):
    monkeypatch.setattr(database, "OVERLAP", 5)


def test_a_query_is_read_from_where_it_stopped(table, tmp_path, make_log, lake_of, add):
    url, insert = table
    rows = make_log().sample(fraction=1, shuffle=True, seed=0).with_row_index("id")
    slow = pl.col("id") == 38
    insert(rows[:40].remove(slow))
    workspace = init_workspace(tmp_path, url, overrides=[QUERY]).workspace
    assert add(workspace).events == 39
    assert add(workspace) is None
    insert(pl.concat([rows[40:], rows.filter(slow)]))
    batch = add(workspace)
    assert (batch.events, batch.repeated) == (21, 5)
    assert_frame_equal(Lake(workspace).events(), lake_of(make_log()).events())


def test_undone_rows_stay_out_though_the_database_has_them(table, tmp_path, make_log, add):
    url, insert = table
    rows = make_log().with_row_index("id")
    insert(rows[:20])
    overrides = [QUERY, "data.events.incremental=timestamp"]
    workspace = init_workspace(tmp_path, url, overrides=overrides).workspace
    add(workspace)
    insert(rows[20:40])
    Lake(workspace).undo(add(workspace).number)
    insert(rows[40:])
    add(workspace)
    kept = pl.concat([rows[:20], rows[40:]])
    assert Lake(workspace).events()["timestamp"].to_list() == kept["timestamp"].to_list()


def test_a_failed_query_gives_the_database_s_reason(table, tmp_path):
    with pytest.raises(DataError, match="nowhere.*data.events.query"):
        init_workspace(tmp_path, table[0], overrides=["data.events.query=SELECT * FROM nowhere"])


def test_a_bad_row_is_reported_once_and_the_url_can_come_from_the_environment(
    tmp_path, add, monkeypatch
):
    connection = sqlite3.connect(tmp_path / "app.db")
    connection.executescript(
        "CREATE TABLE log (user_id, item_id, timestamp, device DEFAULT 'tv');"
        "INSERT INTO log (user_id, item_id, timestamp) VALUES "
        "(9223372036854775807, 1, 1700000000), ('007', 2.0, '2024-01-01'), (1, 1, 'never');"
    )
    connection.close()
    monkeypatch.setenv("APP_DB", f"sqlite:///{tmp_path}/app.db")
    workspace = init_workspace(tmp_path, "$APP_DB", overrides=[QUERY]).workspace
    assert (add(workspace).rejected, add(workspace)) == (1, None)
    assert Lake(workspace).events().select("user_id", "item_id").rows() == [
        ("9223372036854775807", "1"), ("007", "2"),
    ]  # fmt: skip


def test_a_password_is_neither_stored_nor_shown(postgres, tmp_path):
    with pytest.raises(SettingsError, match="PGPASSWORD") as error:
        init_workspace(tmp_path, postgres.replace("app@", "app:hunter2@"), overrides=[QUERY])
    assert "hunter2" not in str(error.value)


def test_a_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(DataError, match="unable to open"):
        init_workspace(tmp_path, f"sqlite:///{tmp_path}/app.db", overrides=[QUERY])
    assert not list(tmp_path.iterdir())

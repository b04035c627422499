"""From the inbox and the served log to the lake."""

from datetime import UTC, datetime

import polars as pl
import pytest

from watchnext.components.data import feedback
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import Served, ServedLog, new_request_id
from watchnext.core.workspace import Workspace
from watchnext.features.clock import DAY, HOUR, SECOND, wall_clock


class App:
    def __init__(self, folder, monkeypatch, clicks=True, overrides=()):
        rows = range(400)
        log = pl.DataFrame(
            {
                "user_id": [f"old{n % 20}" for n in rows],
                "item_id": [f"x{n % 31}" for n in rows],
                "timestamp": [datetime(2024, 1, 1, n // 60, n % 60, tzinfo=UTC) for n in rows],
                "click": [n % 2 for n in rows],
                "like": [int(n % 6 == 1) for n in rows],
                "watch_seconds": [n % 2 * (n + 0.5) for n in rows],
            }
        )
        (log if clicks else log.filter(click=1).drop("click")).write_parquet(folder / "log.parquet")
        init_workspace(folder, str(folder / "log.parquet"))
        self.workspace, self.monkeypatch = Workspace.open(folder, overrides), monkeypatch
        self.ingest()

    def serve(self, user, items="abc", device="phone", time=None, call="recommend"):
        now = wall_clock()
        place = (device, "home", None, None)
        served = Served(now, new_request_id(now), call, user, time or now, *place, None, "", "")
        served.items = list(items)
        ServedLog(self.workspace).append([served])
        return served.request_id

    def post(self, user, item, request=None, **more):
        named = {"request_id": request} if request else {}
        Inbox(self.workspace).add_events([{"user_id": user, "item_id": item, **named, **more}])

    def ingest(self, later=0):
        self.monkeypatch.setattr(feedback, "wall_clock", lambda: wall_clock() + later)
        if staged := feedback.stage_all(self.workspace):
            commit(self.workspace, staged)
        return staged

    def rows(self, user, *columns):
        return Lake(self.workspace).events().filter(user_id=user).select(columns).rows()


@pytest.fixture
def app(tmp_path, monkeypatch):
    return App(tmp_path, monkeypatch)


def test_feedback_in_pieces_and_out_of_order_is_one_impression_of_its_list(app):
    shown = wall_clock() - 100 * SECOND
    request = app.serve("ann", time=shown)
    app.post("ann", "b", request, like=1.0, timestamp=shown + 90 * SECOND)
    app.post("ann", "b", request, watch_seconds=60.0, timestamp=shown + 65 * SECOND)
    app.ingest()
    app.post("ann", "b", request, watch_seconds=30.0, timestamp=shown + 35 * SECOND)
    app.post("ann", "b", request, click=1.0, timestamp=shown + 5 * SECOND)
    app.ingest()
    offsets = [(pl.col(n).dt.epoch("us") - shown) // SECOND for n in ("timestamp", "like__at")]
    columns = ("position", "device", "click", "watch_seconds", "like", *offsets)
    assert app.rows("ann", *columns) == [(2, "phone", 1, 60, 1, 0, 90)]


def test_a_client_that_reports_only_clicks_has_misses_once_feedback_has_had_its_time(app):
    request = app.serve("ann")
    app.serve("ben", "de")
    app.serve("ben", "fg", call="rank")
    app.post("ann", "b", request, click=1.0)
    app.post("ann", "c", click=1.0)
    app.post("ann", "c", like=1.0)
    app.ingest()
    assert app.rows("ann", "item_id", "click", "like") == [("b", 1, None), ("c", 1, 1)]
    assert app.rows("ben", "item_id") == []
    app.ingest(later=HOUR)
    assert app.rows("ann", "item_id", "click", "like") == [("a", 0, 0), ("b", 1, 0), ("c", 1, 1)]
    assert app.rows("ben", "item_id", "position", "click") == [("d", 1, 0), ("e", 2, 0)]
    assert app.ingest(later=HOUR) is None

    app.post("ann", "a", request, click=1.0)
    app.ingest(later=DAY)
    assert app.rows("ann", "item_id", "click") == [("a", 1), ("b", 1), ("c", 1)]


def test_a_client_that_reports_impressions_has_no_miss_for_what_it_never_showed(app):
    request, other = app.serve("ann"), app.serve("ben", device="tv")
    app.serve("cat")
    app.post("ann", "a", request)
    app.post("ann", "b", request, click=1.0, position=7)
    app.post("ben", "a", other, click=1.0)
    app.ingest()
    assert (1, 0) not in app.rows("ann", "position", "click")
    app.ingest(later=HOUR)
    assert app.rows("ann", "item_id", "position", "click") == [("a", 1, 0), ("b", 7, 1)]
    assert app.rows("cat", "item_id") == []
    assert app.rows("ben", "click") == [(1,), (0,), (0,)]


def test_lists_are_no_misses_when_feedback_does_not_come_through_the_service(app):
    app.serve("ann")
    assert app.ingest(later=HOUR) is None


def test_the_events_own_time_settles_a_fast_forwarded_log(app):
    start = wall_clock() - 300 * DAY
    app.post("ann", "a", app.serve("ann", time=start), click=1.0, timestamp=start + SECOND)
    later = [{"user_id": "z", "item_id": str(n), "timestamp": start + DAY} for n in range(60)]
    Inbox(app.workspace).add_events(later[:5])
    app.ingest()
    assert len(app.rows("ann", "click")) == 1
    Inbox(app.workspace).add_events(later[5:])
    app.ingest()
    assert len(app.rows("ann", "click")) == 3


def test_a_log_of_watches_stays_one(tmp_path, monkeypatch):
    app = App(tmp_path, monkeypatch, clicks=False)
    app.post("ann", "b", app.serve("ann"), watch_seconds=9.0)
    app.post("ann", "z")
    app.post("ann", "z", like=1.0)
    assert len(feedback.all_events(app.workspace).filter(user_id="ann")) == 2
    app.ingest(later=HOUR)
    assert app.rows("ann", "item_id", "position", "like") == [("b", 2, 0), ("z", None, 1)]
    assert "click" not in Lake(app.workspace).events()


def test_only_rows_that_the_lake_has_expire(app):
    app.post("ann", "a", app.serve("ann"), click=1.0)
    app.ingest(later=HOUR)
    app.post("ben", "a", app.serve("ben"), click=1.0)
    app.ingest(later=31 * DAY)
    assert Inbox(app.workspace).events()["user_id"].to_list() == ["ben"]
    assert ServedLog(app.workspace).query("SELECT user_id FROM lists") == [("ben",)]
    assert len(app.rows("ann", "click")) == len(app.rows("ben", "click")) == 3

"""Each page in Chromium, on a workspace whose MLflow is down."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments import release
from watchnext.components.experiments.check import check
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.runs import FlowRun, note_run
from watchnext.components.recommender.bundle import Bundle
from watchnext.core.workspace import Workspace
from watchnext.deploy.console import app

MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def site(hosting, two_versions):
    """An experiment that has been checked three times and has ramped, on 240 requests."""
    workspace = two_versions()
    release.start(workspace, "2")
    with hosting(workspace) as site, ThreadPoolExecutor(16) as callers:
        for step in range(3):
            at = (Lake(workspace).end() + timedelta(hours=1 + 3 * step)).isoformat()
            asks = [{"user_id": f"new{step}-{n}", "timestamp": at} for n in range(80)]
            replies = callers.map(lambda ask: site.post("recommend", **ask), asks)
            events = [
                ask | {"item_id": reply["items"][0]["item_id"], "watch_seconds": 20 + n % 30}
                for n, (ask, reply) in enumerate(zip(asks, replies, strict=True))
            ]
            site.post("events", events=events)
            site.worker._flush()
            check(workspace)
        yield site


@pytest.fixture(scope="module")
def empty(hosting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    (folder / "watchnext.yaml").write_text("{}")
    with hosting(Workspace.open(folder)) as site:
        yield site


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("", ["No model yet", "No lists were served", "No flow has run", "Nothing has changed"]),
        ("/rollout", ["No rollout yet", "watchnext rollout start"]),
        ("/model", ["No model yet", "watchnext run"]),
        ("/user", ["Nobody has been served yet"]),
        ("/user?id=1&video=2", ["No video is available", "No watches are known", "Unknown"]),
    ],
)
def test_an_empty_workspace_says_what_is_missing_and_offers_no_action(page, empty, path, texts):
    assert page.goto(f"{empty.url}/console{path}").status == 200
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)
    expect(page.locator(".actions a")).to_have_count(0)


def test_now_shows_the_arms_their_traffic_the_data_and_the_last_runs(page, site):
    failed = {"outcome": "failed", "message": "The disk is full.", "seconds": 3}
    note_run(site.workspace, FlowRun(flow="retrain", ended=datetime.now(UTC), **failed))
    page.goto(f"{site.url}/console")
    expect(page.locator("h1")).to_have_text("Version 2 is on trial against version 1")
    stats = page.locator(".stat")
    expect(stats.nth(1)).to_contain_text("50% of users")
    expect(stats.nth(2)).to_contain_text(f"{Lake(site.workspace).batches()[0].events:,} events")
    expect(stats.nth(3)).to_contain_text("Live events await")
    lists = page.locator("#traffic td:nth-child(2)").all_inner_texts()
    assert len(lists) == 2 and sum(map(int, lists)) == len(ServedLog(site.workspace).latest(999))
    expect(page.locator("#runs")).to_contain_text("retrain failed The disk is full.")
    expect(page.locator("#models tr").last).to_contain_text("version 1 champion")


def test_a_rollout_shows_its_lift_over_time_its_guardrails_and_its_trail(page, site):
    decision = check(site.workspace).decision
    page.goto(f"{site.url}/console")
    page.get_by_text("See the rollout").click()
    expect(page.locator("#decision")).to_contain_text(decision.reason)
    expect(page.locator("#lift circle")).to_have_count(2)
    expect(page.locator("#lift .band")).to_be_visible()
    rows = page.locator("#guardrails li")
    expect(rows).to_contain_text([estimate.name for estimate in decision.estimates])
    expect(rows.first).to_contain_text(decision.estimates[0].change().partition(" (")[0])
    expect(page.locator("#audit li")).to_contain_text(["now has 50%", "was started by hand"])


def test_a_model_shows_its_gates_and_its_four_diagnostics(page, site):
    manifest = Bundle.open(site.workspace.bundle("1")).manifest
    page.goto(f"{site.url}/console/model")
    expect(page.locator("h1")).to_have_text("Version 1 champion")
    page.locator("#gates summary").click()
    expect(page.locator("#gates li:visible")).to_have_count(len(manifest.gates["checks"]))
    objectives = list(manifest.settings["objectives"])
    expect(page.locator("#experts h3")).to_have_text(objectives)
    expect(page.locator("#calibration h3")).to_have_text(objectives)
    expect(page.locator("#calibration figure").first.locator("circle")).to_have_count(10)
    expect(page.locator("#trade-off circle.ring").first).to_be_visible()
    first, last = (page.locator("#position circle").nth(n).bounding_box() for n in (0, -1))
    assert last["x"] > first["x"] and last["y"] > first["y"]
    page.get_by_role("link", name="v2").click()
    expect(page.locator("h1")).to_have_text("Version 2 challenger")


def test_a_user_shows_the_lists_that_would_be_served_and_logs_none(page, site):
    user, watched = Lake(site.workspace).events().filter(click=1)["user_id", "item_id"].row(-1)
    reply = site.post("recommend", user_id=user, explain=True)
    site.worker._flush()
    logged = len(ServedLog(site.workspace).latest(999))
    page.goto(f"{site.url}/console/user")
    page.get_by_role("link", name=user, exact=True).click()
    expect(page.locator("#assignment")).to_contain_text(f"Gets the {reply['arm']}'s list")
    for arm in ("champion", "challenger"):
        ids = page.locator(f"#{arm} li small bdi:first-child")
        expect(ids).to_have_text([item["item_id"] for item in reply["items"]])
    expect(page.locator("#champion .tags").first).to_contain_text(reply["items"][0]["sources"][0])
    expect(page.locator("#history")).to_contain_text(watched)
    page.get_by_label("Why not this video?").fill(watched)
    page.get_by_role("button", name="Look up").click()
    expect(page.locator("#fate li b")).to_have_text(["Already watched"] * 2)
    site.worker._flush()
    assert len(ServedLog(site.workspace).latest(999)) == logged


def test_markup_in_titles_and_ids_shows_as_text(page, site):
    user, item = f"user {MARKUP}", f"video {MARKUP}"
    site.post("items", items=[{"item_id": item, "title": f"title {MARKUP}", "channel_id": MARKUP}])
    site.post("events", events=[{"user_id": user, "item_id": item, "click": 1}])
    site.post("recommend", user_id=user)
    site.worker._flush()
    site.worker.fleet.refresh()
    page.goto(f"{site.url}/console/user")
    page.get_by_role("link", name=user).click()
    expect(page.locator("h1")).to_have_text(f"User {user}")
    page.locator("#history").get_by_role("link", name=f"title {MARKUP}").click()
    expect(page.locator("#fate small")).to_have_text(f"{item} · {MARKUP}")
    expect(page.get_by_label("User id")).to_have_value(user)
    expect(page.get_by_label("Why not this video?")).to_have_value(item)
    expect(page.locator("main img")).to_have_count(0)
    assert page.goto(f"{site.url}/console/model?{urlencode({'version': MARKUP})}").status == 404
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)


@pytest.mark.parametrize("path", ["", "/rollout", "/model", f"/user?id={'u' * 200}&video=v1"])
def test_no_page_is_wider_than_a_phone(page, site, path):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.goto(f"{site.url}/console{path}").status == 200
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("path", "status"),
    [("model?version=../1", 404), ("rollout?id=x", 404), (f"user?id={'u' * 257}", 422), ("x", 404)],
)
def test_a_bad_address_gets_a_page_that_says_so(site, path, status):
    reply = site.http.get(f"/console/{path}")
    assert (reply.status_code, "That did not work" in reply.text) == (status, True)


def test_a_slow_page_holds_up_neither_lists_nor_a_confirmation(site, monkeypatch):
    entered, released, now_page = threading.Event(), threading.Event(), app.now_page

    def slow(*given):
        entered.set()
        released.wait()
        return now_page(*given)

    monkeypatch.setattr(app, "now_page", slow)
    with ThreadPoolExecutor(1) as viewer:
        viewed = viewer.submit(site.http.get, "/console")
        try:
            assert entered.wait(60)
            assert site.post("recommend", user_id="1")["items"]
            assert site.http.get("/console/change/rollback").status_code == 200
        finally:
            released.set()
        assert viewed.result().status_code == 200


def test_a_rollback_needs_confirming_and_keeps_the_results(page, site):
    """Last, since it ends the experiment."""
    record = DeploymentRecord(site.workspace)
    page.goto(f"{site.url}/console/rollout")
    page.get_by_role("link", name="Roll back").click()
    expect(page.locator("h1")).to_have_text("Roll back to version 1?")
    page.get_by_role("link", name="Cancel").click()
    assert record.read().challenger == "2"
    page.get_by_role("link", name="Roll back").click()
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("h1")).to_have_text("Version 2 against version 1 rolled back")
    expect(page.locator("#audit li").first).to_contain_text("console (127.0.0.1)")
    expect(page.locator("#lift .band")).to_be_visible()
    site.holds("1")
    assert record.read().paused
    page.get_by_role("link", name="Resume releases").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#audit li").first).to_contain_text("were resumed")
    assert not record.read().paused

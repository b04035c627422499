"""Who may look and act, with keys and without."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from watchnext.components.experiments import release
from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.deploy.console import access

KEYS = {"WATCHNEXT_API_KEY": "app", "WATCHNEXT_VIEW_KEY": "vü+&", "WATCHNEXT_ADMIN_KEY": "admin"}


@pytest.fixture(scope="module")
def workspace(two_versions):
    return two_versions()


@pytest.fixture(scope="module")
def keyed(hosting, workspace):
    with hosting(workspace, **KEYS) as site:
        yield site


@pytest.fixture(scope="module")
def unkeyed(hosting, workspace):
    with hosting(workspace) as site:
        yield site


@pytest.fixture(autouse=True)
def record(workspace):
    """Each test begins with version 2 on trial."""
    record = DeploymentRecord(workspace)
    record.write(Deployment(revision=record.read().revision, champion="1"), "test", "test")
    release.start(workspace, "2")
    return record


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Sign in").click()


@pytest.mark.parametrize("path", ["", "/rollout", "/model", "/user?id=1", "/change/promote"])
def test_with_keys_every_page_needs_one_that_may_view(keyed, path):
    def status(**headers):
        return keyed.http.get(f"/console{path}", headers=headers).status_code

    assert status() == status(cookie=f"{access.COOKIE}=9999999999.00") == 401
    assert status(authorization="Bearer app") == 403
    assert status(authorization="Bearer vü+&".encode()) == 200
    assert status(authorization="Bearer admin") == 200


def test_a_viewer_signs_in_and_promotes_only_with_the_admin_key(page, keyed, record):
    page.goto(f"{keyed.url}/console/rollout")
    sign_in(page, "app")
    expect(page.get_by_role("alert")).to_contain_text("does not open the console")
    sign_in(page, KEYS["WATCHNEXT_VIEW_KEY"])
    for key, champion in ((KEYS["WATCHNEXT_VIEW_KEY"], "1"), ("admin", "2")):
        expect(page).to_have_url(f"{keyed.url}/console/rollout")
        page.get_by_role("link", name="Promote").click()
        page.get_by_label("Admin key").fill(key)
        page.get_by_role("button", name="Promote").click()
        assert record.read().champion == champion
        page.goto(f"{keyed.url}/console/rollout")
    expect(page.locator("#decision")).to_contain_text("Version 2 was promoted by hand.")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")


def test_a_cookie_opens_only_the_console_and_expires(keyed, monkeypatch):
    def signed_in(back):
        form, origin = {"key": "admin", "back": back}, {"origin": keyed.url}
        reply = keyed.http.post("/console/sign-in", data=form, headers=origin)
        keyed.http.cookies.clear()
        assert reply.headers["location"] == "/console" and "HttpOnly" in reply.headers["set-cookie"]
        return {"cookie": reply.headers["set-cookie"].partition(";")[0]}

    cookie = signed_in("//elsewhere.invalid/console")
    assert keyed.http.get("/console", headers=cookie).status_code == 200
    assert keyed.http.post("/admin/rollback", json={}, headers=cookie).status_code == 401
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    assert keyed.http.get("/console", headers=signed_in("")).status_code == 401


def test_with_no_keys_another_pages_form_changes_nothing(page, unkeyed, record):
    before = record.read()
    form = (
        f'<form method="post" action="{unkeyed.url}/console/change/rollback">'
        f'<input name="seen" value="{before.situation}"><button>Go</button></form>'
    )

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{form}".encode())

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
    with page.expect_response("**/rollback") as sent:
        page.get_by_role("button").click()
    assert sent.value.status == 403
    unsaid = unkeyed.http.post("/console/change/rollback", data={"seen": before.situation})
    assert unsaid.status_code == 403 and record.read() == before


def test_an_action_holds_through_a_ramp_but_not_for_another_rollout(page, unkeyed, record):
    page.goto(f"{unkeyed.url}/console")
    page.get_by_role("link", name="Roll back").click()
    promoted = release.promote(unkeyed.workspace)
    page.get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("alert")).to_contain_text("has changed since you looked")
    assert record.read() == promoted

    release.start(unkeyed.workspace, "1")
    page.goto(f"{unkeyed.url}/console")
    page.get_by_role("link", name="Roll back").click()
    record.write(record.read().but(share=0.5), "ramp", "test")
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("h1")).to_have_text("Version 1 against version 2 rolled back")
    page.locator("#rollouts a").nth(1).click()
    expect(page.locator("h1")).to_have_text("Version 2 against version 1 promoted")
    expect(page.locator(".actions a")).to_have_count(0)

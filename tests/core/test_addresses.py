from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.data.inbox import Inbox
from watchnext.components.data.lake import Lake
from watchnext.core import addresses
from watchnext.core.addresses import cause_of, server_url
from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store

DATABASE = "stores.database=postgresql://127.0.0.1/app"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stores.database=postgresql://app:hunter2@db/app", "holds a password"),
        ("stores.database=postgresql://db/app?password=hunter2", "holds a password"),
        ("stores.online=redis://:hunter2@cache", "holds a password"),
        ("stores.online=redis://:$hunter2@cache", "holds a password"),
        ("stores.files=s3://key:hunter2@bucket", "holds a password"),
        ("stores.database=mysql://db/app", "like postgresql://"),
        ("stores.online=cache:6379", "like redis://"),
        ("stores.files=s3://bucket", "files needs database"),
    ],
)
def test_an_unsafe_or_unknown_address_is_refused_and_not_repeated(override, message):
    with pytest.raises(SettingsError, match=message) as refusal:
        Settings().with_overrides([override])
    assert "hunter2" not in str(refusal.value)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_password_from_the_environment_reaches_the_driver_as_it_is(password):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORD", password)
        url = urlsplit(server_url("redis://app:${WORD}@cache/1", "stores.online", ("redis",)))
    assert (unquote(url.password), url.hostname, url.path) == (password, "cache", "/1")


@pytest.mark.parametrize(
    "url",
    ["redis://:a@hunter2@cache", "redis://:hunter2/a@cache", "redis://:hunter2%@c", "hunter2"],
)
def test_a_url_whose_password_could_pass_for_a_host_is_refused_unprinted(url, monkeypatch):
    monkeypatch.setenv("URL", url)
    with pytest.raises(SettingsError, match="stores.online") as refusal:
        server_url("${URL}", "stores.online", ("redis",))
    assert "hunter2" not in str(refusal.value)


def test_a_drivers_message_loses_the_password():
    url = "redis://app:hunter%402@cache"
    assert (
        cause_of(OSError(f"hunter@2 refused at {url}\nmore"), url) == "*** refused at redis://cache"
    )


@pytest.mark.parametrize(
    ("overrides", "use", "extra"),
    [
        ([DATABASE], Inbox, "postgres"),
        (["stores.online=redis://127.0.0.1"], Store.of, "redis"),
        ([DATABASE, "stores.files=s3://bucket"], Lake, "s3"),
    ],
)
def test_a_missing_extra_gets_its_install_command(overrides, use, extra, tmp_path, monkeypatch):
    monkeypatch.setattr(addresses, "find_spec", lambda module: None)
    with pytest.raises(SettingsError, match=rf"pip install '\.\[{extra}\]'"):
        use(Workspace(tmp_path, Settings().with_overrides(overrides)))

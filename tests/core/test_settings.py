import runpy
from pathlib import Path

import pytest

from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings, load_settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranker: {expertz: 2}", "ranker.expertz: unknown setting"),
        ("ranker: {experts: 0}", "ranker.experts: Input should be greater than 0"),
        ("ranker: {primary: like}", "ranker.primary"),
        ("objectives: {score: {}}", "objectives.score"),
        ("ranker: [", "not valid YAML"),
    ],
)
def test_bad_settings_name_the_file_and_the_key(tmp_path, text, message):
    (path := tmp_path / "watchnext.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"watchnext.yaml.*{message}"):
        load_settings(path)


def test_an_override_changes_one_key_and_keeps_its_neighbours():
    sources = Settings().with_overrides(["retrieval.sources.fresh=0"]).retrieval.sources
    assert sources == Settings().retrieval.sources | {"fresh": 0}


def test_the_settings_reference_is_what_the_code_says():
    docs = Path(__file__).parents[2] / "docs"
    page = runpy.run_path(str(docs / "reference.py"))["page"]()
    assert (docs / "settings.md").read_text("utf-8") == page, (
        "python docs/reference.py > docs/settings.md"
    )

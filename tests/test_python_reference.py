import inspect
import pkgutil
import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")


def test_the_example_runs(trained):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example.replace("path/to/workspace", str(trained.root)), names := {})
    assert len(names["videos"]) == 5


def test_each_call_takes_what_the_page_says():
    calls = re.findall(r"^\| `([\w.]+)\((.*)\)` \|", PAGE, re.MULTILINE)
    assert len(calls) == 7
    for name, written in calls:
        found = pkgutil.resolve_name(name if "." in name else f"watchnext:Recommender.{name}")
        taken = [each for each in inspect.signature(found).parameters if each != "self"]
        assert [word.strip("* ").partition("=")[0] for word in written.split(",")] == taken, name

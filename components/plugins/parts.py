"""The decorators that a plug-in uses, and the loading of its text into parts."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, Literal, TypeVar, overload

from watchnext.core.errors import PluginError
from watchnext.core.settings import Settings
from watchnext.core.settings.models import QUOTAS
from watchnext.core.settings.plugins import Plugin

Kind = Literal["feature", "source", "hide", "rerank", "gate"]
F = TypeVar("F", bound=Callable[..., Any])

SIZE, MAX_SIZE = 30, 1_000
_MARK = "__watchnext__"


def feature(function: F) -> F:
    """Takes `Pairs`, and gives a number for each. The ranker learns from it."""
    return _marked(function, "feature")


@overload
def source(function: F, /) -> F: ...
@overload
def source(*, size: int) -> Callable[[F], F]: ...
def source(function: Any = None, /, *, size: int = SIZE) -> Any:
    """Takes the catalogue, and gives `item_id` and `score`, of which the best `size` are ranked.

    To give each request its own list, return a function that takes `Requests` and adds `request`.
    """
    if not (isinstance(size, int) and 0 < size <= MAX_SIZE):
        raise ValueError(f"size must be a whole number from 1 to {MAX_SIZE}")
    if function is None:
        return lambda function: _marked(function, "source", size)
    return _marked(function, "source", size)


def hide(function: F) -> F:
    """Takes `Pairs`, and gives true for each that must not be shown."""
    return _marked(function, "hide")


def rerank(function: F) -> F:
    """Takes `Pairs` with their `score` and `place`, and gives a new score for each."""
    return _marked(function, "rerank")


def gate(function: F) -> F:
    """Takes a `Review`, and gives whether the model passes, and why."""
    return _marked(function, "gate")


def _marked(function: F, kind: Kind, size: int = 0) -> F:
    if not callable(function):
        raise TypeError(f"@watchnext.{kind} goes on a function, and takes no plain arguments")
    setattr(function, _MARK, (kind, size))
    return function


@dataclass(frozen=True)
class Part:
    plugin: Plugin
    kind: Kind
    name: str
    function: Callable[..., Any]
    size: int

    def __str__(self) -> str:
        return f"Plug-in {self.plugin.file}, {self.kind} {self.name}"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever goes wrong inside, the error names this part."""
        with _blaming(self.plugin, str(self)):
            yield


def parts_of(settings: Settings, *kinds: Kind) -> list[Part]:
    """In the order of `plugins`, and of each file."""
    found: dict[tuple[Kind, str], Part] = {}
    for part in (part for plugin in settings.plugins for part in load(plugin)):
        if (first := found.setdefault((part.kind, part.name), part)) is not part:
            raise PluginError(f"{part}: {first.plugin.file} has one of that name. Rename either.")
    return [part for part in found.values() if part.kind in kinds]


def is_learnt(plugin: Plugin) -> bool:
    """Whether a model's arrays depend on it, as they do not on rules and gates."""
    return any(part.kind in ("feature", "source") for part in load(plugin))


@cache
def load(plugin: Plugin) -> tuple[Part, ...]:
    """Each text gets a module of its own, so two versions of one file can run side by side."""
    if plugin.source is None:
        raise PluginError(
            f"Plug-in {plugin.file} cannot be read. Put it in the workspace as UTF-8 text, or take "
            "it out of `plugins`."
        )
    module, where = ModuleType(f"watchnext_plugin_{plugin.digest}"), _where(plugin)
    sys.modules[module.__name__] = module
    # Tracebacks then show this text, and not what the file holds by now.
    linecache.cache[where] = (len(plugin.source), None, plugin.source.splitlines(True), where)
    with _blaming(plugin, f"Plug-in {plugin.file}"):
        exec(compile(plugin.source, where, "exec"), vars(module))
    parts = tuple(
        Part(plugin, mark[0], name, value, mark[1])
        for name, value in vars(module).items()
        if callable(value) and isinstance(mark := getattr(value, _MARK, None), tuple)
    )
    if not parts:
        raise PluginError(
            f"Plug-in {plugin.file} adds nothing. Mark a function with @watchnext.feature, "
            ".source, .hide, .rerank or .gate."
        )
    for part in parts:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", part.name):
            raise PluginError(f"{part}: name it with ASCII words joined by single underscores.")
        if part.kind == "source" and part.name in QUOTAS:
            raise PluginError(f"{part}: a built-in source has that name. Choose another.")
    return parts


def _where(plugin: Plugin) -> str:
    return f"{plugin.file}@{plugin.digest}"


@contextmanager
def _blaming(plugin: Plugin, who: str) -> Iterator[None]:
    from polars.exceptions import PanicException

    try:
        yield
    except (Exception, SystemExit, PanicException) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == _where(plugin)]
        line = f", line {lines[-1]}" if lines else ""
        kind = "" if isinstance(error, PluginError) else f"{type(error).__name__}: "
        cause = str(error).partition("\n\n")[0][:600]
        raise PluginError(f"{who}{line}: {kind}{cause}") from error

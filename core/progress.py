"""Progress bars for long work. They go to standard error, and only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(steps: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    bar: Iterable[T] = tqdm(steps, description, total, leave=False, disable=None, delay=0.5)
    return bar

"""Where a chart's marks go, in percent of its area. `templates/parts.html` draws them as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    step: float
    style: str
    """A format for the ticks, such as `{:+.0%}`."""

    @classmethod
    def over(
        cls, title: str, values: Iterable[float], style: str = "{:,.4g}", least_step: float = 0
    ) -> "Axis":
        """Holds the values with a little room, and has a few round ticks."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        room = (high - low) / 25 or abs(high) / 10 or 1
        low, high = (low - room if low else 0), high + room
        rough = max((high - low) / 6, least_step)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
        return cls(title, low, high, step, style)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        steps = range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)
        return [
            (self.at(n * self.step), self.style.format(n * self.step) if n else "0") for n in steps
        ]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    look: str = "c0"
    """A class in the style sheet: a colour from `c0` to `c7`, `guide` or `limit`."""
    dots: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    band: Sequence[Point] = ()
    """The outline of a shaded area."""
    notes: Sequence[tuple[float, str]] = ()
    """Labelled places on the x axis."""
    star: Point | None = None

    def placed(self, points: Iterable[Point]) -> list[Point]:
        finite = (point for point in points if all(map(math.isfinite, point)))
        return [(self.x.at(x), round(100 - self.y.at(y), 2)) for x, y in finite]

    def path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{x},{y}" for x, y in self.placed(points))


@dataclass(frozen=True)
class Interval:
    """An estimate's place on a scale of its own, with no change in the middle."""

    low: float
    middle: float
    high: float

    @classmethod
    def around(cls, value: float, radius: float) -> "Interval":
        reach = abs(value) + radius or 1
        return cls(*(round(50 + 46 * (value + n * radius) / reach, 2) for n in (-1, 0, 1)))


def level(name: str, x: Axis, height: float, look: str = "guide") -> Line:
    return Line(name, [(x.low, height), (x.high, height)], look)


def colour(number: int) -> str:
    return f"c{number % 8}"

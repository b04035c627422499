"""What a caller can ask for, over HTTP or in Python, and the limits on it."""

import base64
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Final

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import TypedDict

from watchnext.components.data.values import LARGEST
from watchnext.core.errors import DataError

MAX_K: Final = 1_000
MAX_IDS: Final = 5_000
MAX_ID_LENGTH: Final = 256


def _in_range(moment: datetime) -> datetime:
    if not 1000 <= moment.year < 3000:
        raise ValueError("the year must be from 1000 to 2999")
    return moment.replace(tzinfo=moment.tzinfo or UTC)


Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH, pattern=r"^[^\x00]*$")]
IdList = Annotated[list[Id], Field(max_length=MAX_IDS)]
Time = Annotated[datetime, AfterValidator(_in_range)]
Count = Annotated[int, Field(ge=1, le=MAX_K)]
Value = StrictBool | Annotated[int, Field(gt=-(2**63), lt=2**63)] | float | Id
STRICT: Final = ConfigDict(
    extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
)


class Range(TypedDict, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    min: Value
    max: Value


Conditions = Annotated[
    dict[Id, Value | Annotated[list[Value], Field(max_length=MAX_IDS)] | Range],
    Field(max_length=20),
]
_PerItem = Annotated[list[float | None], Field(max_length=MAX_IDS)]
_PAGES: Final = TypeAdapter(IdList)


class Ask(BaseModel):
    model_config = STRICT

    user_id: Id | None = None
    """Left out for an anonymous visitor."""
    timestamp: Time | None = None
    """ISO 8601. Left out, the present."""
    device: Id | None = None
    surface: Id | None = None
    region: Id | None = None
    context_item_id: Id | None = None
    """The video being watched."""
    context: Annotated[dict[Id, Value | _PerItem | None], Field(max_length=100)] | None = None
    """The columns under `features.context`. In `/rank`, a list has a number for each video."""
    history: IdList | None = None
    """Videos just watched that have not been posted as events, oldest first."""
    explain: bool = False
    """Add each video's sources and predictions."""

    def settle_context(self, kinds: Mapping[str, str]) -> None:
        """Gives each value the type that the lake would store, and drops those that are null."""
        if not self.context:
            return
        settled: dict[str, Any] = {}
        for name, value in self.context.items():
            if name not in kinds:
                known = ", ".join(kinds) or "nothing"
                raise DataError(f"context.{name}: unknown. features.context names {known}.")
            if isinstance(value, list) and (
                kinds[name] != "numeric"
                or not isinstance(self, RankAsk)
                or len(value) != len(self.item_ids)
            ):
                raise DataError(f"context.{name}: a list is for /rank, with a number for each id.")
            if value is None:
                continue
            if kinds[name] == "categorical":
                settled[name] = category(value)
            elif isinstance(value, str) or any(
                abs(x or 0) >= LARGEST for x in (value if isinstance(value, list) else [value])
            ):
                raise DataError(f"context.{name}: give a number, smaller than {LARGEST:g}.")
            else:
                settled[name] = value if isinstance(value, list) else float(value)
        self.context = settled


def category(value: Any) -> str:
    """As a file's cell is read, so that `true` and `4.0` are the categories of the log."""
    whole = isinstance(value, float) and value.is_integer()
    return (
        str(value).lower()
        if isinstance(value, bool)
        else str(int(value) if whole else value).strip()
    )


class ListAsk(Ask):
    k: Count = 10
    """How many videos."""
    exclude: IdList | None = None
    """Videos to leave out."""
    filter: Conditions | None = None
    """For each attribute of the videos: a value, a list of values, or a `min` and a `max`."""
    page_token: Annotated[str, Field(max_length=2_000_000)] | None = None
    """The `next_page_token` of the page before."""

    def earlier_pages(self) -> list[str]:
        return _PAGES.validate_json(base64.urlsafe_b64decode(self.page_token or "W10="))

    def next_page_token(self, item_ids: list[str]) -> str:
        """It lists the videos so far, so any worker can go on from it."""
        shown = [*self.earlier_pages(), *item_ids] if self.page_token else item_ids
        return base64.urlsafe_b64encode(orjson.dumps(shown[-MAX_IDS:])).decode()

    def model_post_init(self, context: object) -> None:
        if self.page_token:
            try:
                self.exclude = [*(self.exclude or ()), *self.earlier_pages()]
            except ValueError:
                raise ValueError("page_token is not the next_page_token of a reply") from None


class RecommendAsk(ListAsk):
    pass


class SimilarAsk(ListAsk):
    item_id: Id


class RankAsk(Ask):
    item_ids: IdList


def problems(error: ValidationError) -> str:
    """Names each field at fault, and never repeats its value, which may be huge."""
    found = error.errors(include_url=False, include_input=False, include_context=False)
    return "; ".join(
        f"{'.'.join(str(part)[:60] for part in problem['loc']) or 'body'}: "
        + ("unknown field" if problem["type"] == "extra_forbidden" else problem["msg"])
        for problem in found[:5]
    )

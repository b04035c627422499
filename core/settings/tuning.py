"""What `watchnext tune` searches."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from watchnext.core.settings.section import Section


class Span(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be under high, and above 0 on a log scale")
        return self


class TuneSettings(Section):
    metric: str = "ndcg_at_10"
    """What to improve, by its key in MLflow, such as click.auc or watch_seconds.rmse."""
    space: Annotated[
        dict[str, Span | Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)
    ] = {
        "training.learning_rate": Span(low=0.001, high=0.01, log=True),
        "training.embedding_rate": Span(low=0.01, high=0.1, log=True),
        "ranker.formulation": ["item", "user", "hybrid"],
        "ranker.experts": [2, 4, 8],
        "retrieval.network.width": [32, 48, 96],
    }
    """For each dotted key: a list of choices, or `low`, `high` and whether the scale is `log`."""

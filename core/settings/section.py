"""The base of every block of settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable, and an unknown key is an error. A field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

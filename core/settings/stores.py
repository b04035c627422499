"""Stores that several machines can share. Each one left out is embedded in the workspace."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from watchnext.core.addresses import has_password
from watchnext.core.settings.section import Section


def _like(pattern: str, example: str) -> AfterValidator:
    def checked(address: str) -> str:
        # Only ${NAME} is filled in here, so any other $ is a letter of a password.
        if has_password(re.sub(r"\$(?!\{)", "_", address)):
            raise ValueError("holds a password. Put it in the environment, and write ${NAME} here")
        if not re.fullmatch(rf"{pattern}://\S+|\$\{{\w+\}}\S*", address):
            raise ValueError(f"write an address like {example}, or ${{NAME}}")
        return address

    return AfterValidator(checked)


class StoreSettings(Section):
    database: Annotated[str, _like("postgres(ql)?", "postgresql://USER@HOST/NAME")] | None = None
    """PostgreSQL, for the inbox, served lists, rollout state, Feast's registry and locks."""
    online: Annotated[str, _like("rediss?", "redis://HOST:6379/0")] | None = None
    """Redis, for Feast's online store."""
    files: Annotated[str, _like("s3", "s3://BUCKET/PREFIX")] | None = None
    """S3, for the lake and the feature files. Keys, region and endpoint are AWS_* variables."""
    prefect: Annotated[str, _like("https?", "http://HOST:4200/api")] | None = None
    """A Prefect server's API. PREFECT_API_URL overrides it."""

    @model_validator(mode="after")
    def _has_a_lock(self) -> Self:
        if self.files and not self.database:
            raise ValueError("files needs database, whose lock keeps a bucket to one writer")
        return self

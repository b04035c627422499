"""Reads the user and item pairs that `watchnext score` is asked about."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from watchnext.components.data.files import LINE, read_chunks
from watchnext.components.data.mapping import REASON, Mapping
from watchnext.components.data.schema import SESSION
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.workspace import Workspace

_USED = (c.USER, c.ITEM, c.TIME, c.REQUEST, *c.CONTEXT, c.CONTEXT_ITEM, SESSION)


def read_pairs(workspace: Workspace, path: str | Path) -> pl.DataFrame:
    """One row for each of the file's, in order. Time and context are there when it has them."""
    if not Path(path).is_file():
        raise DataError(f"{path} is not a file.")
    events = Mapping.of(workspace.settings, "events", standard=True)
    columns = {
        name: column for name, column in events.columns.items() if name in (*_USED, *events.context)
    }
    mapping = replace(events, columns=columns, required=(c.USER, c.ITEM), watches_click=False)
    rows, rejected = mapping.read(
        read_chunks(Path(path), mapping.source, mapping.is_header), str(path)
    )
    if rejected.height:
        # Leaving a row out would shift every score after it.
        raise DataError(
            f"{path}, line {rejected[LINE][0]}: {rejected[REASON][0]}. "
            f"Rows that cannot be read: {rejected.height:,}."
        )
    if rows.is_empty():
        raise DataError(f"{path} has no rows under its header.")
    return rows

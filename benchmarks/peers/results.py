"""The peers' cached results, which any environment with Polars can read."""

import json
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.splits import OUT

FOLDER = OUT / "peers"


def result_path(kind: str, name: str) -> Path:
    return FOLDER / kind / f"{name}.json"


def save(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(".tmp")
    scratch.write_text(json.dumps(rows, indent=1))
    scratch.replace(path)


def read(kind: str) -> pl.DataFrame:
    """`lists` has a row per peer and split, `predictions` a row per peer and seed."""
    paths = sorted((FOLDER / kind).glob("*.json"))
    if not paths:
        raise SystemExit(f"No results in {FOLDER / kind}. Run `make peers` first.")
    return pl.DataFrame([row for path in paths for row in json.loads(path.read_text())])


def show(frame: pl.DataFrame) -> None:
    with pl.Config(
        tbl_formatting="MARKDOWN", tbl_rows=-1, tbl_cols=-1, tbl_width_chars=250, fmt_str_lengths=60
    ):
        pl.Config.set_tbl_hide_column_data_types(True).set_tbl_hide_dataframe_shape(True)
        print(frame.with_columns(pl.selectors.float().round(4)), end="\n\n")

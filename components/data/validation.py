"""Checks a staged batch with Great Expectations, and writes the result as Data Docs."""

import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import great_expectations as gx
import polars as pl
from great_expectations.data_context.types import base as config
from great_expectations.exceptions.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.metadata_types import FailureSeverity

from watchnext.components.data import drift
from watchnext.components.data.lake import REJECTED, Lake
from watchnext.components.data.manifest import Batch
from watchnext.components.data.schema import KEY, TABLES, Table
from watchnext.core import columns as c
from watchnext.core.errors import DataError, SettingsError

log = logging.getLogger(__name__)
# Its renderer logs a traceback for each table cell that it has no figure for, and carries on.
logging.getLogger("great_expectations.render").setLevel(logging.CRITICAL)

PART_ROWS: Final = 1_000_000
"""Great Expectations takes pandas frames, so a large batch is checked a part at a time."""
RANGES: Final = {c.POSITION: (1, None), c.WATCH_SECONDS: (0, None), c.DURATION: (0, None)} | (
    dict.fromkeys((c.CLICK, c.LIKE, c.SHARE, c.DISMISS), (0, 1))
)


def check_batch(lake: Lake, staged: Path, batch: Batch, accept: bool) -> Path:
    shutil.rmtree(lake.reports, ignore_errors=True)
    context = _context(lake.reports / "docs")
    problems = []

    bounds = list(_bounds(lake, batch))
    summary = pl.DataFrame({bound.name: [bound.value] for bound in bounds})
    failed = _run(context, "batch", summary, [_within(bound) for bound in bounds])
    names = {result.expectation_config.kwargs["column"] for result in failed}
    for bound in bounds:
        if bound.name in names and bound.blocks:
            problems.append(_breach(bound))
        elif bound.name in names:
            log.warning("%s", _breach(bound))

    for table in TABLES:
        for index, rows in enumerate(_parts(staged, table), 1):
            name = table if index == 1 else f"{table}_{index}"
            contract, own = list(_contract(table, rows)), list(_own(lake, table))
            # Python strings cost more than all the checks, and the contract only looks for gaps.
            lengths = pl.selectors.string().str.len_bytes()
            lean = rows.select(expectation.column for expectation in contract).with_columns(lengths)
            needed = rows if own else lean
            suite = contract + own
            problems += [_failure(table, result) for result in _run(context, name, needed, suite)]

    _keep_only_figures(context.validation_results_store)
    context.build_data_docs()
    _without_remote_images(lake.reports / "docs")
    index_page = lake.reports / "docs" / "index.html"
    if batch.rejected:
        shutil.copy(staged / REJECTED, lake.reports / REJECTED)
    if problems and accept:
        log.warning("Accepted in spite of:\n%s", "\n".join(f"- {p}" for p in problems))
    elif problems:
        lines = ["The batch was refused, and nothing has changed."]
        lines += [f"- {problem}" for problem in dict.fromkeys(problems)]
        if batch.rejected:
            rejected = pl.read_csv(staged / REJECTED, n_rows=3, infer_schema=False, glob=False)
            lines += [f"  {source}, line {n}: {reason}" for source, n, reason in rejected.rows()]
            lines.append(f"All {batch.rejected:,} rejected rows: {lake.reports / REJECTED}")
        lines.append(f"Report: {index_page}")
        lines.append("Fix the export or the settings, or take it as it is: `ingest --accept`.")
        raise DataError("\n".join(lines))
    return index_page


def _bounds(lake: Lake, batch: Batch) -> Iterator[drift.Bound]:
    checks = lake.workspace.settings.data.checks
    for table in TABLES:
        if readings := [r for r in batch.readings if r.table == table and r.rows]:
            worst = max(readings, key=lambda reading: reading.rejected / reading.rows)
            meaning = f"The share of {table} rows that cannot be read (data.checks.max_bad_share)"
            share = worst.rejected / worst.rows
            yield drift.Bound(f"bad_{table}", share, None, checks.max_bad_share, meaning)
    history = [earlier.profile for earlier in lake.batches()]
    if not history and f"{c.CLICK}.rate" in batch.profile:
        clicks = batch.profile[f"{c.CLICK}.rate"] * batch.profile[f"{c.CLICK}.count"]
        meaning = "The number of clicks (is data.events.columns.click the right column?)"
        yield drift.Bound("clicks", round(clicks), 1, None, meaning)
    if checks.history:
        yield from drift.bounds(batch.profile, history, checks.min_rows)


def _within(bound: drift.Bound) -> Any:
    return ExpectationConfiguration(
        "expect_column_max_to_be_between",
        {"column": bound.name, "min_value": bound.low, "max_value": bound.high},
        description=f"{bound.meaning} must be {_allowed(bound)}.",
        severity=FailureSeverity.CRITICAL if bound.blocks else FailureSeverity.WARNING,
    ).to_domain_obj()


def _expect(kind: str, **arguments: Any) -> Any:
    return ExpectationConfiguration(kind, arguments).to_domain_obj()


def _allowed(bound: drift.Bound) -> str:
    limits = {"at least": bound.low, "at most": bound.high}
    return " and ".join(f"{word} {_figure(x)}" for word, x in limits.items() if x is not None)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _breach(bound: drift.Bound) -> str:
    return f"{bound.meaning} is {_figure(bound.value)}; expected {_allowed(bound)}."


def _parts(staged: Path, table: Table) -> Iterator[pl.DataFrame]:
    if table != "events":
        for file in sorted(staged.glob(f"{table}-*.parquet")):
            yield from pl.read_parquet(file, glob=False).iter_slices(PART_ROWS)
    elif files := sorted(staged.glob("events/*/*.parquet")):
        rows = pl.scan_parquet(files, hive_partitioning=False, glob=False)
        rows = rows.rename(lambda name: name.removesuffix(c.CATEGORY).removesuffix(c.NUMBER))
        yield from rows.collect_batches(chunk_size=PART_ROWS)


def _contract(table: Table, rows: pl.DataFrame) -> Iterator[Any]:
    for name in (KEY[table], c.TIME if table == "events" else c.VALID_FROM):
        yield _expect("expect_column_values_to_not_be_null", column=name)
    for name, (low, high) in RANGES.items():
        if name in rows and table == ("items" if name == c.DURATION else "events"):
            yield _expect(
                "expect_column_values_to_be_between", column=name, min_value=low, max_value=high
            )


def _own(lake: Lake, table: Table) -> Iterator[Any]:
    for index, own in enumerate(lake.workspace.settings.data.checks.expectations):
        if own.table == table:
            try:
                yield _expect(own.type, **own.kwargs)
            except (GreatExpectationsError, ValueError) as error:
                cause = " ".join(str(error).split())
                raise SettingsError(f"data.checks.expectations.{index}: {cause}") from None


def _failure(table: Table, result: Any) -> str:
    expectation, found = result.expectation_config, result.result
    arguments = {key: value for key, value in expectation.kwargs.items() if key != "batch_id"}
    if "unexpected_count" in found:
        outcome = f"{found['unexpected_count']:,} values do not meet it"
    elif "observed_value" in found:
        outcome = f"found {str(found['observed_value'])[:200]}"
    else:
        outcome = "it could not be run: check that the column is there, under watchnext's name"
    return f"{table}: {expectation.type} {arguments}: {outcome}."


def _context(folder: Path) -> Any:
    """Held in memory, so that nothing stored names the workspace's path."""
    context = gx.get_context(
        mode="ephemeral",
        project_config=config.DataContextConfig(
            store_backend_defaults=config.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
            progress_bars=config.ProgressBarsConfig(globally=False),
            analytics_enabled=False,
        ),
    )
    site: Any = {
        "class_name": "SiteBuilder",
        "show_how_to_buttons": False,
        "store_backend": {
            "class_name": "TupleFilesystemStoreBackend",
            "base_directory": str(folder),
        },
        "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
    }
    context.add_data_docs_site("watchnext", site)
    return context


def _run(context: Any, name: str, rows: pl.DataFrame, expectations: list[Any]) -> list[Any]:
    """The results that failed."""
    if not expectations:
        return []
    asset = context.data_sources.add_pandas(name).add_dataframe_asset("staged")
    definition = gx.ValidationDefinition(
        name=name,
        data=asset.add_batch_definition_whole_dataframe("staged"),
        suite=context.suites.add(gx.ExpectationSuite(name, expectations=expectations)),
    )
    # Narrower numbers would be compared one at a time, in Python.
    rows = rows.cast({pl.Float32: pl.Float64, pl.Int32: pl.Int64})
    outcome = context.validation_definitions.add(definition).run(
        batch_parameters={"dataframe": rows.to_pandas()},
        result_format="BASIC",
    )
    return [result for result in outcome.results if not result.success]


def _keep_only_figures(store: Any) -> None:
    """Data Docs print values unescaped, and are copied to MLflow, where none could be erased."""
    for key in store.list_keys():
        outcome = store.get(key)
        for result in outcome.results:
            result.result = {k: v for k, v in result.result.items() if isinstance(v, int | float)}
            result.exception_info = {"raised_exception": False}
        store.set(key, outcome)


def _without_remote_images(folder: Path) -> None:
    """The logo is fetched from its maker with an id in the address, which reports each view."""
    for page in folder.rglob("*.html"):
        text = page.read_text(encoding="utf-8")
        remote = r"https://great-expectations-web-assets[^\"')]*"
        page.write_text(re.sub(remote, "data:,", text), encoding="utf-8")
    shutil.rmtree(folder / "static" / "images", ignore_errors=True)

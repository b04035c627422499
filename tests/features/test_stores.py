import time
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from watchnext.features.offline import OfflineRows
from watchnext.features.online import entity_key
from watchnext.features.rows import ATTRIBUTE
from watchnext.features.store import Store
from watchnext.features.views import ITEM_VIEW, USER_VIEW, WRITTEN_AT


@pytest.fixture
def far_from_greenwich(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.usefixtures("far_from_greenwich")
def test_feast_reads_what_it_would_have_written_itself(tables, log_of, tmp_path):
    store = Store(tmp_path)
    store.refresh(log_of(*tables(0)), {})
    feast = store.feast
    for view, file in ((USER_VIEW, store.users_file), (ITEM_VIEW, store.items_file)):
        rows = pl.read_parquet(file).drop(pl.selectors.starts_with(ATTRIBUTE))
        keys = [entity_key(rows.columns[0], name) for name in rows.to_series()]
        asked = (feast.config, feast.get_feature_view(view), keys)
        ours = feast._get_provider().online_read(*asked)
        stamped = rows.with_columns(pl.lit(datetime.now(UTC)).alias(WRITTEN_AT))
        feast.write_to_online_store(view, stamped.to_pandas())
        assert all(len(values) == rows.width - 2 for _, values in ours)
        assert ours == feast._get_provider().online_read(*asked)


def test_offline_files_stay_bounded_and_still_answer_for_the_days_that_are_kept(tmp_path):
    start, keep = datetime(2024, 1, 1, tzinfo=UTC), timedelta(days=5)
    for day in range(40):
        offline = OfflineRows(tmp_path, start + timedelta(days=day), keep, anew=False)
        rows = pl.DataFrame({"id": ["busy", "idle"], "changed": [day, 0]})
        offline.add(rows if offline.whole else rows.head(1))
        offline.prune()
        stored = set(pl.read_parquet(tmp_path).rows())
        assert {("idle", 0), *(("busy", d) for d in range(max(day - 5, 0), day + 1))} <= stored
        assert len(list(tmp_path.iterdir())) <= 10

import os
from pathlib import Path

import pytest
from hypothesis import settings

import watchnext  # noqa: F401  (turns telemetry off before any test imports a library)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("WATCHNEXT_TEST_DATA")
    if not folder:
        pytest.skip("WATCHNEXT_TEST_DATA does not name the folder of public logs")
    return Path(folder).resolve()

"""Video and feed recommendation, from watch logs to a served model."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from watchnext.components.recommender.api import Recommender

__version__ = "0.1.0"
__all__ = ["Recommender", "__version__"]

# Each library reads its switch on import, so these come before any of them.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "BENTOML_DO_NOT_TRACK": "True",
    "GX_ANALYTICS_ENABLED": "false",
    # torch's and FAISS's idle threads would otherwise spin, which on a busy machine stalls both.
    "OMP_WAIT_POLICY": "PASSIVE",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `watchnext --help` must not pay.
    if name == "Recommender":
        from watchnext.components.recommender.api import Recommender

        return Recommender
    raise AttributeError(f"module 'watchnext' has no attribute {name!r}")

"""Video and feed recommendation, from watch logs to a served model."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from watchnext.components.plugins.inputs import Pairs, Requests
    from watchnext.components.plugins.parts import feature, gate, hide, rerank, source
    from watchnext.components.plugins.review import Review
    from watchnext.components.recommender.api import Recommender

__version__ = "0.1.0"
__all__ = ["Pairs", "Recommender", "Requests", "Review", "__version__", "feature", "gate", "hide", "rerank", "source"]
_HOMES = {
    "Recommender": "recommender.api",
    "Review": "plugins.review",
    **dict.fromkeys(("Pairs", "Requests"), "plugins.inputs"),
    **dict.fromkeys(("feature", "gate", "hide", "rerank", "source"), "plugins.parts"),
}

# Each library reads its switch on import, so these come before any of them.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "BENTOML_DO_NOT_TRACK": "True",
    "GX_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    # torch's and FAISS's idle threads would otherwise spin, which on a busy machine stalls both.
    "OMP_WAIT_POLICY": "PASSIVE",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `watchnext --help` must not pay.
    if name in _HOMES:
        return getattr(import_module(f"watchnext.components.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'watchnext' has no attribute {name!r}")

"""Where the console is, and the other pages that it links to."""

from collections.abc import Mapping
from typing import Final

ROOT: Final = "/console"
LINK_VARIABLES: Final = {
    "MLflow": "WATCHNEXT_MLFLOW_URL",
    "Prefect": "WATCHNEXT_PREFECT_URL",
    "Data Docs": "WATCHNEXT_DATA_DOCS_URL",
}


def links(environment: Mapping[str, str]) -> dict[str, str]:
    given = {name: environment.get(variable, "") for name, variable in LINK_VARIABLES.items()}
    return {name: url.rstrip("/") for name, url in given.items() if url}

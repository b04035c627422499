"""The bundle as an MLflow model. MLflow stores this file in place of a pickle."""

from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.batch import recommend_users
from watchnext.components.recommender.bundle import Bundle
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.workspace import SETTINGS_FILE, Workspace


class Watchnext(PythonModel):
    """Takes rows of `user_id` and an optional `k`, and gives `user_id, item_id, rank, score`."""

    def load_context(self, context: PythonModelContext) -> None:
        folder = Path(context.model_config["workspace"])
        found = Workspace.open(folder) if (folder / SETTINGS_FILE).exists() else None
        self.recommender = Recommender(Bundle.open(Path(context.artifacts["bundle"])), found, None)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        single = isinstance(model_input, dict) and isinstance(model_input.get(c.USER), str | int)
        asked = pd.DataFrame([model_input] if single else model_input)
        if c.USER not in asked:
            raise DataError(f"The input needs a {c.USER} column, and may have k.")
        k = asked.get("k", pd.Series((params or {}).get("k", 10), asked.index))
        k.index = asked[c.USER].astype(str)
        k = k[~k.index.duplicated()]
        lists = recommend_users(self.recommender, k.index.tolist(), int(k.max())).to_pandas()
        return lists[lists[c.RANK] <= lists[c.USER].map(k)].reset_index(drop=True)


mlflow.models.set_model(Watchnext())

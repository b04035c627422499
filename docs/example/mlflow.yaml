tracking_uri: sqlite:///.watchnext/mlflow/mlflow.db
registry_uri: null
experiment: watchnext
artifact_location: null
registered_model: watchnext

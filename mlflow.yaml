# Where watchnext records its runs and model versions.
# Relative paths start at this file's folder. ${NAME} is read from the environment.

# A SQLite file, a database (postgresql+psycopg://HOST/NAME) or an MLflow server (https://HOST).
tracking_uri: sqlite:///.watchnext/mlflow/mlflow.db

# The model registry. With null, it is in the tracking store.
registry_uri: null

experiment: watchnext

# A folder or a bucket (s3://BUCKET/PREFIX), fixed when the experiment is created.
# With null, an MLflow server keeps the artifacts; without a server, .watchnext/mlflow/artifacts does.
artifact_location: null

registered_model: watchnext

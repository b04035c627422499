# Where watchnext records its runs and model versions.
# Relative paths start at this file's folder. ${NAME} is read from the environment.

# A SQLite file, a database (postgresql+psycopg://HOST/NAME) or an MLflow server (https://HOST).
tracking_uri: sqlite:///.watchnext/mlflow/mlflow.db

# The model registry. With null, it is in the tracking store.
registry_uri: null

experiment: watchnext

# A folder or a bucket (s3://BUCKET/PREFIX). With null, an MLflow server chooses.
# It applies when the experiment is created.
artifact_location: .watchnext/mlflow/artifacts

registered_model: watchnext

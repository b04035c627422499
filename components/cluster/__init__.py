"""Work on a Ray cluster. Nothing here imports Ray until `compute.ray` is set."""

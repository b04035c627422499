"""The multi-task ranker."""

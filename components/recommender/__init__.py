"""The request path and the model bundle."""

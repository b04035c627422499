"""Other libraries on the same splits. They run in `.venv-peers`: see `make peers`."""

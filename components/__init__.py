"""Plain Python and torch, with no Prefect or BentoML."""

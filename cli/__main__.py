"""Loads each module of commands, in the order that `--help` lists them."""

from importlib import import_module

from watchnext.cli.app import run

for module in (
    "demo",
    "data",
    "training",
    "tune",
    "compare",
    "lists",
    "serve",
    "rollout",
    "simulate",
    "ui",
    "doctor",
):
    import_module(f"watchnext.cli.{module}")

if __name__ == "__main__":
    run()

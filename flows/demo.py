"""The whole loop on a simulated platform. Every outcome is computed, so runs can differ."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from watchnext.components.data.infer import init_workspace
from watchnext.components.experiments.check import check
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.release import start
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import create, extend, save_world
from watchnext.components.simulation.traffic import Traffic
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.flows.environment import quiet_prefect, use_workspace_prefect
from watchnext.flows.processes import background, free_port

Say = Callable[[str], None]

LOG = "service.log"
MARKER = ".made-by-watchnext-demo"
WORLD = WorldSettings(users=2500, videos=400, clickbait_share=0.25, taste_groups=6)
FIRST_DAYS, SERVED_DAYS, LATER_DAYS = 0.75, 0.25, 1.0
# The defaults suit a week and tens of thousands of users. These suit a day and a thousand.
SETTINGS = [
    "rollout.steps=[0.2, 0.35, 0.5]",
    "rollout.step_hours=3",
    "rollout.window_hours=2",
    "rollout.deadline_days=1",
    "rollout.margin=0.25",
    "rollout.satisfaction_margin=0.15",
    "rollout.planned_users=400",
    "ranker.epochs=4",
    "retrieval.network.epochs=4",
]
CLICKBAIT = [
    "objectives.click.weight=1",
    *(f"objectives.{name}.weight=0" for name in ("watch_seconds", "like", "dismiss")),
    "ranker.relevance_weight=0",
]
CHECK_HOURS = 2
LOAD_SECONDS = 120


def demo(folder: Path, say: Say) -> None:
    started = time.monotonic()

    def chapter(title: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - started), 60)
        say(f"\n[{minutes}:{seconds:02d}] {title}")

    chapter("Simulate a young video platform, and read its logs")
    _clear(folder)
    world, logs = World(WORLD), folder / "logs"
    log, (events, items, users) = create(world, logs, FIRST_DAYS, "parquet")
    say(f"{len(log.events):,} events, {len(log.users):,} users and {len(log.items):,} videos.")
    workspace = init_workspace(folder, events, items, users, overrides=SETTINGS).workspace
    root = str(workspace.root)
    use_workspace_prefect(workspace)
    quiet_prefect()
    os.environ["BENTOML_HOME"] = str(workspace.state / "bentoml")
    from watchnext.components.training.candidate import build_candidate
    from watchnext.flows.retrain import retrain

    chapter("Train and gate the first model")
    first = retrain(root)
    if first.outcome != "champion":
        raise WatchnextError(f"The demo has no model to serve. {first.message}")
    say(first.message)

    port = free_port()
    chapter(f"Serve it at http://127.0.0.1:{port}, and send simulated users")
    command = ["watchnext.cli", "serve", "--port", str(port), "--workspace", root]
    with background(command, port, "/readyz", workspace.state / LOG):
        traffic = Traffic(world, f"http://127.0.0.1:{port}")
        heard = sum(len(step.events) for step in traffic.steps(SERVED_DAYS))
        say(f"{traffic.arms.total():,} lists were served, and {heard:,} events came back.")

        chapter("Retrain on that feedback and another day of logs, and try the new model live")
        extend(world, logs, LATER_DAYS)
        say(retrain(root).message)
        _experiment(workspace, traffic, say)

        chapter("Try to ship clickbait: a model that ranks by clicks alone")
        candidate = build_candidate(Workspace.open(root, CLICKBAIT), True, "clickbait")
        say(f"Version {candidate.version}: {candidate.report.summary()}")
        if candidate.report.outcome != "passed":
            say("Starting it with --force all the same, to see what live traffic makes of it.")
        start(workspace, candidate.version, force=True)
        _experiment(workspace, traffic, say)
    save_world(world, logs)

    champion = DeploymentRecord(workspace).read().champion
    chapter(f"Done. Version {champion} is the champion, after {traffic.arms.total():,} requests.")


def _clear(folder: Path) -> None:
    if (folder / MARKER).exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise WatchnextError(
            f"{folder} holds files that the demo did not make. Name another with --workspace."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).write_text("The next `watchnext demo` deletes this folder.\n")


def _experiment(workspace: Workspace, traffic: Traffic, say: Say) -> None:
    """Sends traffic and checks, as `watchnext schedule` would, until the experiment ends."""
    record = DeploymentRecord(workspace)
    if not (challenger := record.read().challenger):
        return
    # Simulated hours pass in seconds, so they wait for the service to load the model.
    limit = time.monotonic() + LOAD_SECONDS
    ready = f"{traffic.url}/readyz"
    while (
        challenger not in httpx.get(ready, timeout=LOAD_SECONDS, trust_env=False).json()["loaded"]
    ):
        if time.monotonic() > limit:
            raise WatchnextError(f"The service did not load it. See {workspace.state / LOG}.")
        time.sleep(0.2)
    for _ in traffic.steps(2 * workspace.settings.rollout.deadline_days, CHECK_HOURS):
        checked = check(workspace)
        if not record.read().challenger:
            say(checked.summary())
            return
        if checked.decision and checked.decision.action == "ramp":
            say(checked.messages[0])
    raise WatchnextError(f"The experiment never ended. See {workspace.state / LOG}.")

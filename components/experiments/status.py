"""What serves and why, from a few small documents alone."""

import json
from datetime import UTC, datetime
from typing import Any

from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.core.workspace import Workspace

RECENT_CHANGES = 10
KEPT_POINTS = 200
ANALYSIS = "analysis.json"


def status(workspace: Workspace) -> dict[str, Any]:
    """Ready for JSON. `analysis` is the latest check of the running experiment, if any."""
    record = DeploymentRecord(workspace)
    now = record.read()
    if analysis := last_analysis(workspace, now):
        del analysis["history"]
    return {
        **now.model_dump(mode="json", exclude={"format", "share", "salt"}),
        "challenger_share": now.share,
        "analysis": analysis,
        "audit": [
            entry.model_dump(mode="json", exclude={"deployment", "evidence"})
            for entry in record.audit(RECENT_CHANGES)
        ],
    }


def last_analysis(workspace: Workspace, deployment: Deployment) -> dict[str, Any] | None:
    """The latest check of this deployment's experiment, with the `history` of its lift."""
    analysis = json.loads(DeploymentRecord(workspace).documents.read(ANALYSIS) or "{}")
    return analysis if deployment.salt and analysis.pop("salt", None) == deployment.salt else None


def save_analysis(
    workspace: Workspace, deployment: Deployment, analysis: dict[str, Any]
) -> dict[str, Any]:
    """Gives it as `last_analysis` will."""
    history = _history(last_analysis(workspace, deployment), analysis, deployment.share)
    saved = {"checked_at": datetime.now(UTC).isoformat(), **analysis, "history": history}
    text = json.dumps({"salt": deployment.salt} | saved)
    DeploymentRecord(workspace).documents.write(ANALYSIS, text)
    return saved


def _history(
    earlier: dict[str, Any] | None, analysis: dict[str, Any], share: float
) -> list[dict[str, float]]:
    """The primary metric's relative change at each check that could measure one."""
    hours, primary = analysis["hours"], analysis["estimates"][0]
    points = [point for point in (earlier["history"] if earlier else []) if point["hours"] < hours]
    if (found := primary["comparison"]) and found["control"] > 0:
        lift, radius = found["difference"] / found["control"], primary["radius"] / found["control"]
        points.append({"hours": hours, "share": share, "lift": lift, "radius": radius})
    if len(points) > KEPT_POINTS:
        # The most crowded point goes, so those that stay are spread over the whole experiment.
        times = [point["hours"] for point in points]
        del points[min(range(1, KEPT_POINTS), key=lambda n: times[n + 1] - times[n - 1])]
    return points


def as_text(found: dict[str, Any], details: bool) -> str:
    """What `status` gave, for a terminal."""
    lines = [f"Champion:   {found['champion'] or 'none'}"]
    if found["external"]:
        lines[0] += ", on standby while your own recommender serves"
    if found["challenger"]:
        lines.append(
            f"Challenger: {found['challenger']}, with {found['challenger_share'] * 100:g}% of "
            f"users, judged on {found['metric']}"
        )
    if found["waiting"]:
        lines.append(f"Waiting:    {found['waiting']}")
    if found["paused"]:
        lines.append("Automatic releases are paused.")
    if details and (analysis := found["analysis"]):
        lines += ["", f"Checked at {_minute(analysis['checked_at'])}. {analysis['reason']}"]
        lines.append(analysis_table(analysis))
    if details and found["audit"]:
        lines += ["", "Latest changes:"]
        lines += [f"  {_minute(e['at'])}  {e['actor']}  {e['reason']}" for e in found["audit"]]
    return "\n".join(lines)


def analysis_table(analysis: dict[str, Any]) -> str:
    rows = [("Metric", "Control", "Change (always-valid interval)", "Verdict")]
    for estimate in analysis["estimates"]:
        control = f"{estimate['comparison']['control']:.4g}" if estimate["comparison"] else ""
        rows.append((estimate["name"], control, estimate["change"], estimate["verdict"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading = (
        f"{analysis['challenger_users']:,} users have met the challenger and "
        f"{analysis['control_users']:,} the control, in {analysis['hours']:.0f} hours."
    )
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n  ".join([heading, *table])


def next_command(found: dict[str, Any]) -> str:
    if found["paused"]:
        return "rollout resume"
    if found["challenger"] or found["waiting"]:
        return "rollout check"
    return "serve" if found["champion"] else "run"


def _minute(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp):%Y-%m-%d %H:%M} UTC"

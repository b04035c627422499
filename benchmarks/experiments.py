"""False alarms, power and real experiments, through the code that `rollout check` decides with.

python -m benchmarks.experiments [aa] [power] [asos]
"""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from watchnext.components.experiments.assignment import bucket, group_of
from watchnext.components.experiments.check import analyse
from watchnext.components.experiments.decision import PRIMARY_ALPHA, Decision, decide
from watchnext.components.experiments.outcomes import Outcomes, measure
from watchnext.components.experiments.record import Deployment
from watchnext.components.experiments.statistics import Comparison
from watchnext.core.progress import track
from watchnext.core.settings import Settings
from watchnext.features.clock import DAY, HOUR, micros, to_datetime, watermark

SETTINGS = Settings.model_validate(
    {
        "objectives": {
            "click": {"role": "engagement"},
            "watch_seconds": {"kind": "watch_time", "role": "engagement"},
            "like": {},
            "dismiss": {"negative": True},
        }
    }
)
START = 20_000 * DAY
DAYS_BEFORE, DAYS_AFTER = 14, 7.5
STEPS = SETTINGS.rollout.steps
FIRST_STEP = Deployment(champion="1", challenger="2", salt="s", share=STEPS[0], steps=STEPS)
TREATED = pl.col("group") == "challenger"

Ramps = tuple[tuple[int, float], ...]
"""When each share began."""


@dataclass(frozen=True)
class Audience:
    """Visits of returning users with heavy-tailed watch time, before and after the start."""

    visits: pl.DataFrame
    places: list[float]
    replays: dict[Ramps, "Replay"] = field(default_factory=dict)

    @classmethod
    def draw(cls, users: int, seed: int) -> "Audience":
        rng = np.random.default_rng([users, seed])
        rate = 0.5 * rng.lognormal(-0.5, 1, users)
        user = np.repeat(np.arange(users), rng.poisson(rate * (DAYS_BEFORE + DAYS_AFTER)))
        count = len(user)
        click = rng.random(count) < rng.beta(4, 2, users)[user]
        seconds = rng.lognormal(5, 0.8, users)[user] * rng.lognormal(0, 1, count)
        time = START + (rng.uniform(-DAYS_BEFORE, DAYS_AFTER, count) * DAY).astype(np.int64)
        visits = pl.DataFrame(
            {
                "user": user,
                "timestamp": pl.Series(time).cast(pl.Datetime("us", "UTC")),
                "click": click,
                "watch_seconds": click * seconds,
                "like": click & (rng.random(count) < rng.beta(1, 9, users)[user]),
                "dismiss": click & (rng.random(count) < rng.beta(1, 30, users)[user]),
                "failed": rng.random(count) < 0.002,
                "latency_ms": rng.lognormal(2, 0.7, count),
            }
        ).with_columns(user_id=pl.col("user").cast(pl.String), item_id=pl.lit("video"))
        return cls(visits.sort("timestamp"), [bucket(f"{seed}", f"{u}") for u in range(users)])


def experiment(
    audience: Audience, effect: float, settings: Settings, look_hours: int, confirm: bool = True
) -> Decision:
    """Looks at a fixed interval, ramping as told, until a decision ends the experiment.

    `confirm` makes the last decision again from the raw frames, as `rollout check` would.
    """
    deployment, ramps = FIRST_STEP, ((START, FIRST_STEP.share),)
    times = micros(audience.visits["timestamp"])
    first = int(np.searchsorted(times, START))
    start = -watermark(-times[first:][::-1])
    for look in range(START + look_hours * HOUR, int(times[-1]), look_hours * HOUR):
        if ramps not in audience.replays:
            audience.replays[ramps] = Replay(audience, ramps, first)
        replay, known = audience.replays[ramps], int(np.searchsorted(times, look))
        now = watermark(times[:known])
        outcomes = replay.until(look, effect, settings.rollout.cuped)
        decision = decide(outcomes, deployment, settings.rollout, start, now)
        if decision.action == "ramp":
            deployment = deployment.but(share=decision.share, ramped_at=to_datetime(now))
            ramps += ((look, decision.share),)
        elif decision.action != "wait":
            if confirm:
                events = replay.events[:known].with_columns(
                    pl.col("watch_seconds") * (1 + effect * TREATED)
                )
                direct, _ = analyse(events[first:], events, deployment, settings)
                assert (direct.action, direct.reason) == (decision.action, decision.reason)
            return decision
    raise AssertionError("The deadline settles every experiment.")


class Replay:
    """Measures once for each history of ramps, then gives what was known at any look."""

    def __init__(self, audience: Audience, ramps: Ramps, first: int) -> None:
        group = pl.lit("unenrolled")
        for since, share in ramps:
            groups = pl.Series([group_of(place, share) for place in audience.places])
            later = pl.col("timestamp") >= to_datetime(since)
            group = pl.when(later).then(groups.gather(audience.visits["user"])).otherwise(group)
        self.events = events = audience.visits.with_columns(group=group).with_columns(
            model_version=pl.when(TREATED).then(pl.lit("2")).otherwise(pl.lit("1"))
        )
        self.whole = measure(events[first:], events, FIRST_STEP, SETTINGS)
        requests = events[first:].filter(pl.col("group") != "unenrolled")
        order = requests.group_by("user_id").agg(pl.min("timestamp")).sort("timestamp", "user_id")
        rows = order.select("user_id").with_row_index()
        requests = requests.join(rows, on="user_id", maintain_order="left")
        self.times, self.row = micros(requests["timestamp"]), requests["index"].to_numpy()
        self.service = [requests[name].to_numpy() for name in ("failed", "latency_ms")]

    def until(self, look: int, effect: float, cuped: bool) -> Outcomes:
        whole, users = self.whole, np.searchsorted(self.whole.first_seen, look)
        row = self.row[: np.searchsorted(self.times, look)]
        count = np.bincount(row, minlength=users).astype(np.float64)
        *windowed, errors, latency = whole.measures
        measures = [
            replace(
                old,
                total=old.total * (1 + effect * whole.treated * ("seconds" in old.metric.name)),
                before=old.before if cuped else None,
            )
            for old in windowed
        ]
        measures += [
            replace(old, total=np.bincount(row, values[: len(row)], users), count=count)
            for old, values in zip((errors, latency), self.service, strict=True)
        ]
        return Outcomes(whole.first_seen[:users], whole.treated[:users], measures)


def a_against_a() -> None:
    print("| Users | Runs | Win | Alarm | Promoted at the deadline | Undecided |")
    for users, runs in ((1_000, 450), (10_000, 450), (60_000, 100)):
        ends = Counter(
            experiment(Audience.draw(users, seed), 0, SETTINGS, look_hours=1).action
            for seed in track(range(runs), f"A/A, {users:,} users")
        )
        counts = " | ".join(f"{ends[end]}" for end in ("win", "harm", "no_loss", "undecided"))
        print(f"| {users:,} | {runs} | {counts} |", flush=True)


def power(users: int = 60_000, runs: int = 50) -> None:
    plain = SETTINGS.with_overrides(["rollout.cuped=false"])
    effects = (-0.1, -0.05, -0.02, 0.02, 0.05, 0.1)
    ends: dict[tuple[float, bool], list[Decision]] = {}
    for seed in track(range(runs), "Power"):
        audience = Audience.draw(users, seed)
        for effect in effects:
            for settings in (SETTINGS, plain):
                decision = experiment(audience, effect, settings, look_hours=6, confirm=seed < 2)
                ends.setdefault((effect, settings.rollout.cuped), []).append(decision)
    print(f"{users:,} users, {runs} runs a row")
    print("| True effect | CUPED | Caught | Median days when caught | Promoted in the end |")
    for (effect, cuped), decisions in ends.items():
        days = [d.hours / 24 for d in decisions if d.action == ("win" if effect > 0 else "harm")]
        promoted = sum(d.action in ("win", "no_loss") for d in decisions)
        print(
            f"| {effect:+.0%} | {'on' if cuped else 'off'} | {len(days) / runs:.0%} "
            f"| {f'{np.median(days):.1f}' if days else ''} | {promoted / runs:.0%} |"
        )


def asos() -> None:
    """The data holds only running means and variances, so this tries the primary rule alone."""
    folder = Path(os.environ["WATCHNEXT_TEST_DATA"]) / "asos-experiments"
    table = pl.read_csv(next(folder.glob("*.csv")), schema_overrides={"experiment_id": pl.String})
    # Each experiment's first treatment, on the first of its four metrics.
    enough = pl.min_horizontal("count_c", "count_t") >= SETTINGS.rollout.min_users
    table = table.filter(enough, pl.col("metric_id") == 1).filter(
        pl.col("variant_id") == pl.col("variant_id").min().over("experiment_id")
    )
    rollout, rows = SETTINGS.rollout, []
    for (name,), series in table.drop_nulls().sort("time_since_start").group_by("experiment_id"):
        looks = [(row["time_since_start"], _comparison(row)) for row in series.rows(named=True)]
        length, final = looks[-1]
        fixed = _sign(final, final.fixed_radius(rollout.alpha / 2))
        cleared = (
            final.difference - final.fixed_radius(rollout.alpha) > -rollout.margin * final.control
        )
        ours, day = "promoted at the end" if cleared else "undecided", length
        for when, seen in looks:
            radius = seen.sequence_radius(rollout.alpha * PRIMARY_ALPHA, rollout.planned_users)
            if (sign := _sign(seen, radius)) != "neither":
                ours, day = sign, when
                break
        peeked = any(
            _sign(seen, seen.fixed_radius(rollout.alpha / 2)) != "neither" for _, seen in looks
        )
        rows.append((name, final.difference / final.control, fixed, ours, day / length, peeked))
    columns = ["experiment", "final_lift", "fixed_horizon", "watchnext", "share_of_run", "peeking"]
    results = pl.DataFrame(rows, columns, orient="row").sort("experiment")
    output = Path("benchmarks/out/asos.csv")
    output.parent.mkdir(exist_ok=True)
    results.write_csv(output)
    print(f"{len(results)} experiments, one a row in {output}")
    print(
        results.group_by("fixed_horizon", "watchnext")
        .agg(
            pl.len(),
            pl.median("share_of_run"),
            pl.sum("peeking"),
            lowest=pl.min("final_lift"),
            highest=pl.max("final_lift"),
        )
        .sort("fixed_horizon", "watchnext")
    )


def _comparison(row: dict[str, float]) -> Comparison:
    error = np.sqrt(row["variance_c"] / row["count_c"] + row["variance_t"] / row["count_t"])
    users = int(row["count_c"] + row["count_t"])
    return Comparison(users, row["mean_c"], row["mean_t"] - row["mean_c"], error)


def _sign(seen: Comparison, radius: float) -> str:
    return "neither" if abs(seen.difference) <= radius else "win" if seen.difference > 0 else "harm"


if __name__ == "__main__":
    parts = {"aa": a_against_a, "power": power, "asos": asos}
    for part in sys.argv[1:] or parts:
        parts[part]()

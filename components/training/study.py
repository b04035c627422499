"""A search's memory: what has been tried, and what Optuna would try next."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from watchnext.components.recommender.bundle import MODEL_SETTINGS
from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings
from watchnext.core.settings.pins import RULES
from watchnext.core.settings.tuning import Span

RANDOM_TRIALS = 5
# A space that gives this many known points in a row has been searched.
REPEATS = 30
LOSSES = (".nce", ".rmse")


@dataclass(frozen=True)
class Trial:
    number: int
    overrides: list[str]
    value: float | None = None


class Study:
    """Trial 0 is the settings as they are, which any other must beat."""

    def __init__(self, file: Path, settings: Settings, revision: int, gate: int) -> None:
        """Takes up a search of these settings that was cut off, or that had this gate window."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.space = _distributions(settings)
        storage = JournalStorage(JournalFileBackend(str(file)))
        searched = settings.model_dump_json(include={*MODEL_SETTINGS, "tune", "serving"})
        key = hashlib.sha256(f"{revision} {searched}".encode()).hexdigest()[:16]
        cut_off = [
            int(found.study_name.partition(" ")[2])
            for found in storage.get_all_studies()
            if found.study_name.startswith(key) and not found.user_attrs.get("ended")
        ]
        self.until = max((time for time in cut_off if time <= gate), default=gate)
        """No trial sees an event from this time on."""
        self._study = optuna.create_study(
            storage=storage,
            study_name=f"{key} {self.until}",
            direction="minimize" if settings.tune.metric.endswith(LOSSES) else "maximize",
            load_if_exists=True,
        )
        # With the first seed again, a resumed search would repeat its random trials.
        seed = (settings.training.seed + len(self._study.trials)) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        self._unfinished = self._trials(TrialState.RUNNING)
        self.note("ended", False)

    @property
    def notes(self) -> dict[str, Any]:
        return self._study.user_attrs

    def note(self, name: str, value: Any) -> None:
        self._study.set_user_attr(name, value)

    @property
    def tried(self) -> list[Trial]:
        """Those that failed have no value."""
        return self._trials(TrialState.COMPLETE, TrialState.FAIL)

    @property
    def best(self) -> Trial:
        found = self._study.best_trial
        return Trial(found.number, _overrides(found.params), found.value)

    def ask(self) -> Trial | None:
        """Any that an interruption left comes first. None once nothing new is suggested."""
        if self._unfinished:
            return self._unfinished.pop(0)
        if not self._study.trials:
            return Trial(self._study.ask().number, [])
        known = [trial.overrides for trial in self._trials(*set(TrialState) - {TrialState.PRUNED})]
        for attempt in range(REPEATS):
            # Around its favourite, the sampler may offer nothing else.
            sampler = self._study.sampler
            if attempt:
                self._study.sampler = optuna.samplers.RandomSampler(len(self._study.trials))
            asked, self._study.sampler = self._study.ask(self.space), sampler
            if (overrides := _overrides(asked.params)) not in known:
                return Trial(asked.number, overrides)
            self._study.tell(asked, state=TrialState.PRUNED)
        return None

    def tell(self, trial: Trial, value: float | None) -> None:
        self._study.tell(trial.number, value, TrialState.FAIL if value is None else None)

    def _trials(self, *states: TrialState) -> list[Trial]:
        found = self._study.get_trials(deepcopy=False, states=states)
        return [Trial(each.number, _overrides(each.params), each.value) for each in found]


def _overrides(params: dict[str, Any]) -> list[str]:
    """Choices are JSON already. Three digits of a number are as good, and can be read."""
    return [f"{k}={float(f'{v:.3g}') if isinstance(v, float) else v}" for k, v in params.items()]


def _distributions(settings: Settings) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for key, span in settings.tune.space.items():
        if not (key.partition(".")[0] in MODEL_SETTINGS or key.startswith(RULES)):
            raise SettingsError(
                f"tune.space.{key}: only a model's settings and rules are searched."
            )
        values = [span.low, span.high] if isinstance(span, Span) else span
        choices = [json.dumps(value, default=str) for value in values]
        for choice in choices:
            try:
                settings.with_overrides([f"{key}={choice}"])
            except SettingsError as error:
                raise SettingsError(f"tune.space{str(error).removeprefix('--set')}") from None
        if not isinstance(span, Span):
            found[key] = CategoricalDistribution(choices)
        elif _is_whole(settings, key, span):
            found[key] = IntDistribution(int(span.low), int(span.high), span.log)
        else:
            found[key] = FloatDistribution(span.low, span.high, span.log)
    return found


def _is_whole(settings: Settings, key: str, span: Span) -> bool:
    try:
        settings.with_overrides([f"{key}={span.low + min(span.high - span.low, 1) / 2}"])
    except SettingsError:
        return True
    return False

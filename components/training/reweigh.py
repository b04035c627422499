"""`train --from`: a version with another's networks, and other score weights or rules."""

import logging
from collections.abc import Sequence

from watchnext.components.plugins.parts import is_learnt
from watchnext.components.plugins.rehearsal import rehearse
from watchnext.components.recommender.bundle import EVALUATED, SHIPPED, Bundle, Lineage
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import pages
from watchnext.components.training.candidate import Candidate, Making, champion_of
from watchnext.components.training.registry import Registry
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.tracking import Tracker
from watchnext.components.training.warm_start import changed_blocks
from watchnext.core.errors import SettingsError
from watchnext.core.settings.pins import RULES, pins_between, with_pins
from watchnext.core.workspace import Workspace

logger = logging.getLogger(__name__)


def reweigh(
    saved: Workspace, version: str, overrides: Sequence[str], name: str | None
) -> Candidate:
    bundle = Bundle.open(Registry(saved).fetch(version))
    workspace = _changed(saved, version, bundle, overrides)
    settings, made = workspace.settings, bundle.manifest
    log = load_log(workspace)
    rehearse(workspace.root, settings, log)
    states = {state: bundle.model(state) for state in (SHIPPED, EVALUATED)}
    for model in states.values():
        model.settings, model.facts.pins = settings, pins_between(saved.settings, settings)
    start = max(Timeline.cut(log).gate, states[EVALUATED].facts.seen_until)
    lineage = Lineage(
        **made.model_dump(include={"fingerprint", "batches", "revision", "diagnostics"}),
        parent=version,
        training=f"the networks of version {version}",
    )
    label = f"{pages.short(overrides)} from v{version}".lstrip()
    with Tracker(workspace).run(name or label) as run:
        making = Making(workspace, saved.settings, log, run, lineage)
        making.announce(start)
        _, champion = champion_of(workspace) or (None, None)
        judged = states[bundle.state_before(start) or EVALUATED]
        verdict = making.judge(judged, champion, start)
        return making.register(states, verdict, 0.0, None if name else label)


def _changed(saved: Workspace, version: str, bundle: Bundle, overrides: Sequence[str]) -> Workspace:
    """The version's settings and learnt plug-ins, with the workspace's rules and gates."""
    own = bundle.applied_to(saved).settings
    own = with_pins(own, {k: pin for k, pin in bundle.pins.items() if k.startswith(RULES)})
    learnt = {plugin.file: plugin for plugin in own.plugins if is_learnt(plugin)}
    files = {*learnt, *(plugin.file for plugin in saved.settings.plugins)}
    plugins = {plugin.file: plugin for plugin in own.plugins if plugin.file in files}
    for plugin in saved.settings.plugins:
        if plugin.file not in learnt and not is_learnt(plugin):
            plugins[plugin.file] = plugin
        elif plugin != learnt.get(plugin.file):
            logger.warning(
                "%s adds features or sources, and version %s was not trained with it as it is now. "
                "It takes a `train` without --from to use it.",
                *(plugin.file, version),
            )
    base = own.model_copy(update={"plugins": list(plugins.values())})
    workspace = Workspace(saved.root, base).with_overrides(overrides)
    if blocks := changed_blocks(own, workspace.settings):
        raise SettingsError(
            f"--from keeps the networks of version {version}, which this change under "
            f"{', '.join(blocks)} would not fit. It takes objectives.NAME.weight, "
            "ranker.relevance_weight, serving.rules and plug-in rules. For the rest, leave it out."
        )
    return workspace

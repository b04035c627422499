"""Gates a version that has been waiting, against whichever model is champion by now."""

from watchnext.components.evaluation.gates import GateReport
from watchnext.components.evaluation.judge import judge
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.refresh import load_log, refresh_features
from watchnext.components.training.candidate import champion_of
from watchnext.components.training.registry import Registry
from watchnext.components.training.timeline import Timeline
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store


def regate(workspace: Workspace, version: str) -> GateReport:
    with workspace.writing():
        bundle, log = Bundle.open(Registry(workspace).fetch(version)), load_log(workspace)
        refresh_features(workspace, log)
        earliest = min(facts.seen_until for facts in bundle.manifest.states.values())
        start = max(Timeline.cut(log).gate, earliest)
        model, champion = bundle.model(bundle.state_before(start) or ""), champion_of(workspace)
        store, settings = Store.of(workspace), workspace.settings
        return judge(model, champion and champion[1], log, start, store, settings).report

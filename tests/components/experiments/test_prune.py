from watchnext.components.experiments.prune import prune
from watchnext.components.experiments.release import promote, release, rollback, start
from watchnext.components.training.registry import Registry
from watchnext.components.training.tracking import Tracker


def test_pruning_spares_what_is_in_use_the_last_champions_and_the_newest(stocked):
    bundle = stocked().bundle("1")
    workspace = stocked("schedule.keep_versions=1", versions=0)
    registry = Registry(workspace)
    with Tracker(workspace).run("versions") as run:
        for _ in range(10):
            registry.register(bundle, run)
    release(workspace, "1")
    for version in "2345":
        release(workspace, version)
        promote(workspace)
    assert rollback(workspace).previous == ("2", "3")
    start(workspace, "6")
    release(workspace, "8")

    assert prune(workspace) == ["1", "7", "9"]
    kept = ["2", "3", "4", "5", "6", "8", "10"]
    assert [found.version for found in registry.versions()] == registry.local_versions() == kept
    with registry.store.connected() as client:
        aliases = client.get_registered_model(registry.name).aliases
    assert {alias: str(version) for alias, version in aliases.items()} == {
        "champion": "4",
        "challenger": "6",
    }

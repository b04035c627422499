import shutil
from collections import defaultdict

import pytest

from watchnext.components.data.lake import Lake
from watchnext.components.recommender.api import Recommender, open_bundle
from watchnext.components.recommender.asks import RecommendAsk
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.trace import trace
from watchnext.core.settings.serving import RuleSettings
from watchnext.core.workspace import Workspace
from watchnext.features.clock import DAY, wall_clock


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    root = shutil.copytree(trained.root, tmp_path_factory.mktemp("trace") / "workspace")
    workspace = Workspace.open(root, ["serving.rules.per_channel=1"])
    model = Recommender(open_bundle(workspace)[1], workspace, "1")
    model.warm()
    return model


def test_every_videos_fate_agrees_with_the_list_and_with_the_rankers_order(model, trained):
    watches, now = Lake(trained).events().filter(click=1), wall_clock()
    user = watches["user_id"].mode().sort()[0]
    ask = RecommendAsk(user_id=user, k=20)
    listed = model.answer([ask], now)[0].item_ids
    fates = defaultdict(list)
    for item in model.binding.ids.names:
        fates[trace(model, user, item, 20, now).stage].append(item)
    assert [fates[f"Shown at place {n}"] for n in range(1, 21)] == [[item] for item in listed]
    assert set(fates["Already watched"]) == set(watches.filter(user_id=user)["item_id"])
    assert fates["Not nominated"]
    moved = fates["Moved down by a rule"]
    assert moved and all("per_channel" in trace(model, user, v, 20, now).reason for v in moved)
    ranks = sorted(int(stage.split()[1]) for stage in fates if stage.startswith("Ranked"))
    binding, asker = model.binding, model.users.asker(ask, model.binding, now)
    unruled = Funnel(model.model, binding.funnel.items, RuleSettings(per_channel=10))
    order = unruled.ranked(binding.queries([asker.row], [asker.context]), 20).pool.item
    assert ranks[0] > 20
    assert all(fates[f"Ranked {rank}"] == [binding.ids.names[order[rank - 1]]] for rank in ranks)


def test_live_changes_are_named(model):
    gone, disliked = (video.item_id for video in model.recommend("new", k=2))
    inbox = model.users.inbox
    early = {"item_id": "early", "published_at": wall_clock() + DAY}
    inbox.add_items([{"item_id": gone, "available": False}, early])
    inbox.add_events([{"user_id": "new", "item_id": disliked, "click": 0, "dismiss": 1}])
    model.refresh()
    first = model.recommend("new", k=1)[0].item_id
    inbox.add_events([{"user_id": "new", "item_id": first, "click": 0, "position": 1}])
    expected = {
        gone: "Unavailable",
        "early": "Not yet published",
        disliked: "Disliked",
        first: "Moved down by a rule",
        "no such video": "Unknown",
    }
    found = {item: trace(model, "new", item, 10, wall_clock()) for item in expected}
    assert {item: fate.stage for item, fate in found.items()} == expected
    assert "repeat_after_minutes" in found[first].reason

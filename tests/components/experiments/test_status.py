import numpy as np

from watchnext.components.experiments.record import Deployment
from watchnext.components.experiments.status import KEPT_POINTS, last_analysis, save_analysis


def test_the_lifts_history_stays_small_spans_its_experiment_and_ends_with_it(stocked):
    workspace, running = stocked(), Deployment(salt="a", share=0.05)
    primary = {"comparison": {"control": 50, "difference": 5}, "radius": 10}
    for hours in [*range(2 * KEPT_POINTS), 2 * KEPT_POINTS - 1]:
        save_analysis(workspace, running, {"hours": hours, "estimates": [primary]})
    history = last_analysis(workspace, running)["history"]
    assert history[0] == {"hours": 0, "share": 0.05, "lift": 0.1, "radius": 0.2}
    assert len(history) == KEPT_POINTS and history[-1]["hours"] == 2 * KEPT_POINTS - 1
    assert set(np.diff([point["hours"] for point in history])) <= {1, 2, 3, 4}
    later = save_analysis(workspace, running.but(salt="b"), {"hours": 999, "estimates": [primary]})
    assert len(later["history"]) == 1

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.ranking.mmoe import MixtureOfExperts
from watchnext.components.ranking.objectives import Heads
from watchnext.components.training import loop
from watchnext.components.training.quantiles import Quantiles
from watchnext.core.errors import ModelError
from watchnext.core.settings.objectives import Objective
from watchnext.features.attributes import Features

OBJECTIVES = {
    "click": Objective(),
    "watch_seconds": Objective(kind="watch_time"),
    "dismiss": Objective(observed="click", negative=True),
    "rating": Objective(kind="regression", observed="click"),
}
LABELS = np.array(
    [[1, 90, 1, 2], [1, 30, 0, 4], [1, 0, 0, np.nan], [0, 0, np.nan, np.nan]], np.float32
)


@pytest.fixture
def heads():
    heads = Heads(OBJECTIVES, watch_time_weights=True)
    heads.fit(LABELS)
    return heads


def test_each_loss_is_least_at_the_mean_of_its_observed_labels(heads):
    logits = torch.zeros(1, 4, requires_grad=True)
    optimizer = torch.optim.SGD([logits], 1.0)
    for _ in range(300):
        optimizer.zero_grad()
        heads.losses(logits.expand(4, 4), torch.from_numpy(LABELS)).sum().backward()
        optimizer.step()
    values = heads.values(logits.detach())
    assert values[0] == pytest.approx([0.75, 30, 1 / 3, 3], rel=1e-3)
    assert heads.per_impression(values)[0] == pytest.approx([0.75, 30, 0.25, 3], rel=1e-3)


def test_calibration_makes_predicted_totals_match(heads):
    labels, logits = np.tile(LABELS, (500, 1)), torch.full((2_000, 4), -1.0)
    heads.calibrate(logits, labels)
    assert heads.values(logits)[0] == pytest.approx(np.nanmean(labels, axis=0), rel=0.02)


def test_every_factor_of_the_score_rises_with_what_is_wanted(heads):
    low, high = heads.log_terms(heads.values(torch.tensor([[-0.5] * 4, [0.5] * 4])))
    assert (high > low).tolist() == [True, True, False, True]


def test_a_loss_that_turns_nan_stops_training_and_names_the_objective(heads):
    model, labels = torch.nn.Linear(1, 4), torch.from_numpy(LABELS).clone()
    labels[0, 1] = torch.inf

    def losses(rows):
        each = heads.losses(model(torch.ones(4, 1)), labels)
        return dict(zip(OBJECTIVES, each.unbind(), strict=True))

    with pytest.raises(ModelError, match="'watch_seconds' became"):
        loop.fit(loop.Task("ranker", model, lambda: np.arange(4), losses, 4), 1, 0.01)


def test_gate_dropout_zeroes_a_tenth_of_the_weights_and_renormalises():
    torch.manual_seed(0)
    model, x = MixtureOfExperts(5, 2, 8, [4], [4], gate_dropout=0.1), torch.randn(2_000, 5)
    gates = model.gates(x)
    assert (gates == 0).float().mean().item() == pytest.approx(0.1, abs=0.01)
    assert torch.allclose(gates.sum(1), torch.ones(2, 2_000))
    assert (model.eval().gates(x) > 0).all()


@given(st.lists(st.floats(-1e9, 1e9, width=32), min_size=2, max_size=200))
def test_quantiles_keep_order_stay_in_range_and_set_missing_apart(values):
    quantiles = Quantiles(["x"])
    quantiles.fit(Features(("x",), np.array(values, np.float32)[:, None]))
    asked = np.array([np.nan, -1e12, *sorted(values), 1e12], np.float32)[:, None]
    mapped = quantiles(Features(("x",), asked)).numpy()[:, 0]
    assert mapped[0] == 0 < mapped[1] and mapped[-1] <= 1 + 1e-6
    assert (np.diff(mapped) >= -1e-6).all()

"""What needs no cluster. tests/cluster/test_ray.py runs one."""

import pickle
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from watchnext.components.cluster import training
from watchnext.components.cluster.connection import packed
from watchnext.components.cluster.spread import spread
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting, loop
from watchnext.core import addresses
from watchnext.core.errors import SettingsError, StoreError
from watchnext.core.settings import Settings
from watchnext.core.settings.compute import ComputeSettings
from watchnext.features.log import Log


def test_a_workers_share_gives_the_logs_losses_and_holds_no_log(trained, monkeypatch):
    log, model, tasks = load_log(trained), Bundle.open(trained.bundle("1")).model(), []
    monkeypatch.setattr(training, "fit", lambda task, *_: tasks.append(task) or loop.Fit())
    fitting.advance_ranker(model, log, 0, log.end)
    fitting.advance_sources(model, log, 0, log.end)
    monkeypatch.setattr(Log, "__reduce_ex__", lambda *_: pytest.fail("The log was sent."))
    assert [task.name for task in tasks] == ["ranker", "network"]
    for task in tasks:
        every = np.sort(task.examples())
        own = every[task.parting.user(every) % 4 == 1]
        whole, share = (packed(task.parting.losses(examples)) for examples in (every, own))
        assert len(share) < 0.75 * len(whole)
        results = []
        for losses, batch in ((task.losses, own), (pickle.loads(share), np.arange(len(own)))):
            torch.manual_seed(0)
            results.append({name: loss.item() for name, loss in losses(batch[::3]).items()})
        assert results[0] == results[1]


def test_short_fits_stay_here_and_are_as_with_no_cluster(trained):
    log, states = load_log(trained), []
    for overrides in ([], ["compute.ray=127.0.0.1:1"]):
        model = Bundle.open(trained.bundle("1")).model("evaluated")
        chosen = replace(trained, settings=trained.settings.with_overrides(overrides))
        with training.training_for(chosen), pytest.MonkeyPatch.context() as patch:
            patch.setattr(training, "connect", lambda _: pytest.fail("It went to the cluster."))
            torch.manual_seed(0)
            fitting.advance_sources(model, log, model.facts.seen_until, log.end)
        states.append(model.neural.network.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_missing_extra_and_an_absent_cluster_each_say_what_to_do(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        settings = ComputeSettings(ray=f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(StoreError, match="ray start --address"):
            spread(settings, abs, [1], "Trying")
        monkeypatch.setattr(addresses, "find_spec", lambda _: None)
        with pytest.raises(SettingsError, match=r"pip install '\.\[ray\]'"):
            spread(settings, abs, [1], "Trying")


@pytest.mark.parametrize("address", ["auto", "local", "ray://head:10001", "head:99999"])
def test_an_address_that_could_start_a_cluster_of_its_own_is_refused(address):
    with pytest.raises(SettingsError, match="HOST:PORT"):
        Settings().with_overrides([f"compute.ray={address}"])


def test_training_imports_without_ray_and_the_platform():
    absent = ["ray", "prefect", "feast", "mlflow", "bentoml", "great_expectations"]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import {fitting.__name__}"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Videos that people watch soon after the ones that this user has watched."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from watchnext.components.retrieval.source import Nominate, Source
from watchnext.components.retrieval.spread import Graph, seeds, strongest
from watchnext.components.retrieval.watches import Watches
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.state import Items

NEIGHBOURS = 60
WINDOW = 40  # watches on each side that pair with one
BACKWARD = 0.5  # the weight of a video watched before, against one watched after
LATEST_WATCHES = 2_000  # per video
FADE = 0.9


class CoWatch(Source):
    keys: Tensor
    neighbour: Tensor  # [videos, NEIGHBOURS], -1 past the last
    strength: Tensor

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        for name in ("keys", "neighbour", "strength"):
            self.register_buffer(name, torch.empty(0))

    def learn(self, log: Log, until: int) -> None:
        w = Watches.before(log, until, self.vocabulary)
        by_item = np.lexsort((w.time, w.item))
        bounds = np.searchsorted(w.item[by_item], np.arange(len(w.keys) + 1))
        # Dividing by popularity keeps hits from being everything's neighbour.
        mass = np.bincount(w.item, w.weight, len(w.keys)) + 3
        nearness = 1 / np.sqrt(np.arange(WINDOW + 1) + 3)
        neighbour = np.full((len(mass), NEIGHBOURS), -1, np.int32)
        strength = np.zeros(neighbour.shape, np.float32)
        _count(
            w.user,
            w.item,
            w.time,
            w.weight,
            by_item,
            bounds,
            mass**-0.4,
            nearness,
            neighbour,
            strength,
        )
        strength /= mass[:, None] ** 0.6
        self.keys, self.neighbour, self.strength = map(
            torch.from_numpy, (w.keys, neighbour, strength)
        )

    def bind(self, items: Items, trending: Array) -> Nominate:
        index = np.append(items.catalog.ids.find(self.keys.numpy()), -1).astype(np.int32)
        neighbour, present = self.neighbour.numpy(), np.flatnonzero(index >= 0)
        start, end = np.zeros((2, len(items)), np.int64)
        start[index[present]] = present * NEIGHBOURS
        end[index[present]] = present * NEIGHBOURS + (neighbour[present] >= 0).sum(axis=1)
        graph = Graph(index[neighbour].ravel(), self.strength.numpy().ravel(), start, end)
        return lambda queries, depth: graph.spread(seeds(queries, FADE), depth)


@njit(cache=True)
def _count(
    user: Array,
    item: Array,
    time: Array,
    weight: Array,
    by_item: Array,
    bounds: Array,
    damping: Array,
    nearness: Array,
    neighbour: Array,
    strength: Array,
) -> None:
    place = np.full(len(damping), -1, np.int32)
    reached, total = np.empty(len(damping), np.int32), np.empty(len(damping), np.float32)
    for video in range(len(damping)):
        found = 0
        for watch in range(
            max(bounds[video], bounds[video + 1] - LATEST_WATCHES), bounds[video + 1]
        ):
            at = by_item[watch]
            for other in range(max(at - WINDOW, 0), min(at + WINDOW + 1, len(item))):
                near = item[other]
                if user[other] != user[at] or near == video:
                    continue
                if place[near] < 0:
                    place[near], reached[found], total[found] = found, near, 0
                    found += 1
                direction = 1.0 if time[other] >= time[at] else BACKWARD
                total[place[near]] += (
                    direction * weight[other] * nearness[abs(other - at)] * damping[near]
                )
        best = strongest(total[:found], neighbour.shape[1])
        for rank in range(len(best)):
            neighbour[video, rank], strength[video, rank] = reached[best[rank]], total[best[rank]]
        for entry in range(found):
            place[reached[entry]] = -1

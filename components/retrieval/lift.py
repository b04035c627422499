"""How much likelier than average each video is among users with a given token, in few dimensions.

A token is something true of a user: a video that they met, a topic, a trait. Its log lift is
log((together + k) / (expected + k)), which is near zero wherever the evidence is thin.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse

from watchnext.features.ids import Array

# Expected counts are a product of two totals. Their term is interpolated between levels of each.
LEVELS = 48
PASSES, SPARE = 2, 8


class Lift:
    """The matrix of log lifts, [tokens, videos], which is never held in full."""

    def __init__(self, tokens: sparse.csr_array, videos: sparse.csr_array, prior: float) -> None:
        """Both have a row for each user."""
        together = sparse.csr_array(tokens.T.tocsr() @ videos)
        by_token, by_video = together.sum(axis=1), together.sum(axis=0)
        together.data = np.log1p(together.data / np.float32(prior))
        self._seen = together
        (self._token, left), (self._video, right) = _levels(by_token), _levels(by_video)
        expected = np.outer(left, right) / max(by_token.sum(), 1e-9)
        self._expected = np.log1p(expected / prior).astype(np.float32)
        # Common tokens matter more, and each kind of token as much as any other.
        self.emphasis = (np.sqrt(by_token) / max(np.sqrt(by_token).sum(), 1e-9))[:, None]

    def times(self, basis: Array) -> Array:  # [videos, width] -> [tokens, width]
        return np.asarray(
            self._seen @ basis - self._token @ (self._expected @ (self._video.T @ basis))
        )

    def back(self, vectors: Array) -> Array:  # [tokens, width] -> [videos, width]
        return np.asarray(
            self._seen.T @ vectors - self._video @ (self._expected.T @ (self._token.T @ vectors))
        )


def factorise(lifts: Sequence[Lift], focus: Array, rank: int) -> tuple[list[Array], Array]:
    """Each kind's token vectors, and the video vectors whose products with them are the lifts.

    `focus` says how much each video's errors count.
    """
    basis = torch.randn(len(focus), rank + SPARE).numpy()
    focus = focus[:, None].astype(np.float32)
    for _ in range(PASSES):  # subspace iteration
        basis = focus * sum(lift.back(lift.emphasis * lift.times(focus * basis)) for lift in lifts)
        basis = torch.linalg.qr(torch.from_numpy(basis)).Q.contiguous().numpy()
    tokens = [lift.times(focus * basis) for lift in lifts]
    energy = sum((lift.emphasis * part).T @ part for lift, part in zip(lifts, tokens, strict=True))
    rotation = np.linalg.eigh(energy)[1][:, -rank:]
    rotation = np.pad(rotation, ((0, 0), (0, rank - rotation.shape[1])))
    return [part @ rotation for part in tokens], basis @ rotation / focus


def _levels(totals: Array) -> tuple[sparse.csr_array, Array]:
    """Each total as a mix of the two levels around it, [totals, LEVELS], and the levels."""
    levels = totals.max(initial=1e-9) * np.geomspace(1e-5, 1, LEVELS)
    place = np.interp(np.log(np.maximum(totals, levels[0])), np.log(levels), np.arange(LEVELS))
    below = np.minimum(place.astype(np.int64), LEVELS - 2)
    shares = np.column_stack([below + 1 - place, place - below]).astype(np.float32)
    mix = shares.ravel(), (below[:, None] + [0, 1]).ravel(), 2 * np.arange(len(totals) + 1)
    return sparse.csr_array(mix, (len(totals), LEVELS)), levels

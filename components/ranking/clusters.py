"""Louvain communities of users, which can stand in for the users in a video's list."""

import numpy as np

from watchnext.features.ids import Array
from watchnext.features.log import Log

MAX_EDGES = 300_000


def user_clusters(log: Log, rows: Array, seed: int) -> tuple[Array, Array]:
    """The keys of the users who watched something in `rows`, and each one's cluster."""
    import networkx as nx

    rows = rows[log.watched[rows]][-MAX_EDGES:]
    graph = nx.Graph(zip(log.user[rows].tolist(), (-1 - log.item[rows]).tolist(), strict=True))
    cluster = np.full(len(log.users.ids), -1)
    for number, nodes in enumerate(
        nx.community.louvain_communities(graph, threshold=1e-3, seed=seed)
    ):
        cluster[[node for node in nodes if node >= 0]] = number
    return log.users.ids.keys[cluster >= 0], cluster[cluster >= 0]

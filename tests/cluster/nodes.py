"""Two Ray nodes of one core each, on loopback: `python -m tests.cluster.nodes PORT`."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from tests.cluster.servers import HOST, Daemon

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise each process aims a socket at a public address to learn its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # torch would ask DNS for the name of each worker
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "hushray3Vn",
    # On a busy machine, a slow node must not be taken for a dead one.
    "RAY_health_check_failure_threshold": "60",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
}


class Nodes(Daemon):
    def __init__(self, folder):
        super().__init__(folder)
        self.address = f"{HOST}:{self.port}"
        self.command = [sys.executable, "-m", __name__, self.port]
        self.environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "HOME": str(folder)}

    def start(self):
        # Ray gives a node 30 seconds to start, whatever else the machine is doing.
        for _ in range(2):
            with suppress(AssertionError):
                return super().start()
            self.crash()
        return super().start()

    def probe(self):
        assert (self.folder / "ready").exists()


def main(port):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    each = {"node_ip_address": HOST, "num_cpus": 1, "include_log_monitor": False}
    # Even with the dashboard and usage reports off, this process asks clouds' metadata addresses
    # where it is, and tells Ray's makers that it will not report. No setting leaves it out.
    with patch.object(Node, "start_api_server"):
        cluster.add_node(
            gcs_server_port=port,
            include_dashboard=False,
            no_monitor=True,
            dashboard_agent_listen_port=0,
            wait=False,
            **each,
        )
    cluster.add_node(dashboard_agent_listen_port=0, wait=False, **each)
    cluster.wait_for_nodes(timeout=300)
    Path("ready").write_text(str(os.getpid()))
    signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]))

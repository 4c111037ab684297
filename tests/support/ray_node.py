"""One node of a test cluster: `ray_node.py FOLDER CPUS GPUS [HEAD]`. It prints the head's address and its id.

`ray start` would also start Ray's API server. That asks the clouds' metadata addresses where it runs and
sends a report, even with the dashboard and usage statistics off.
"""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

# A refused connection is a missed heartbeat at once, and a slow answer on a busy machine is not.
HEALTH_CHECKS = {"initial_delay_ms": 0, "period_ms": 200, "timeout_ms": 30_000, "failure_threshold": 3}


class QuietNode(Node):
    def start_api_server(self, **_):
        pass


def main(folder, cpus, gpus, head=None):
    settings = {f"health_check_{name}": value for name, value in HEALTH_CHECKS.items()}
    settings |= {"worker_niceness": 0, "enable_metrics_collection": False, "enable_worker_prestart": False}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        temp_dir=folder,
        plasma_directory=folder,
        # Nodes that start together would pick the same names.
        raylet_socket_name=f"{folder}/raylet-{os.getpid()}",
        plasma_store_socket_name=f"{folder}/plasma-{os.getpid()}",
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        resources={"TPU": 0},  # or a machine that has one would ask its cloud about it
        object_store_memory=80 << 20,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=None if head else settings,
    )
    node = QuietNode(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=False)
    print(node.gcs_address, node.node_id, flush=True)
    sys.stdin.read()  # ends when the tests do, however they end
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])

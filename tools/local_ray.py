"""A Ray cluster of several nodes on this machine, for tests and benchmarks that run under `tools.isolated`."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from tools.isolated import is_isolated

_OBJECT_STORE_BYTES = 80 << 20  # This is the smallest size that Ray accepts. opserve stores nothing there.
# The head is started from Python, since `ray start --head` sends a usage report even with usage statistics off.
_HEAD = f"""
import ray, signal, sys
head = ray.init("local", num_cpus=0, object_store_memory={_OBJECT_STORE_BYTES}, include_dashboard=False,
                log_to_driver=False, _temp_dir=sys.argv[1])
print(head.address_info["gcs_address"], flush=True)
signal.pause()
"""
# A node is started as Ray's own tests start one, since `ray start --address` looks for a route to a public address
# even if the node's address is given.
_NODE = f"""
import ray, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
settings = RayParams(gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), memory=int(sys.argv[3]), num_gpus=0,
                     object_store_memory={_OBJECT_STORE_BYTES}, include_log_monitor=False, node_manager_port=0,
                     min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=None)
print(Node(settings, head=False).node_id, flush=True)
signal.pause()
"""


def _process_tree(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            # The command's name, in brackets, may hold spaces. The state and the parent's id come after it.
            _, _, after_name = stat.read_text().rpartition(")")
            parents[int(stat.parent.name)] = int(after_name.split()[1])
    tree = [pid]
    for member in tree:
        tree += [child for child, parent in parents.items() if parent == member]
    return tree


def _kill(process: subprocess.Popen[str]) -> None:
    """Kill a node as a power cut would. All its processes are stopped first, so none can react to another's exit."""
    tree = _process_tree(process.pid)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in tree:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    process.communicate()


class LocalRay:
    """A head node, which hosts no shard, and worker nodes. A process needs `environment` to join the cluster."""

    def __init__(self, nodes: int, cpus: int, memory_bytes: int) -> None:
        if not is_isolated():
            raise RuntimeError("Ray would contact outside addresses; run this under `python -m tools.isolated`")
        self._folder = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        home = Path(self._folder.name)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # By default, any other process would starve the shards.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "ORT_DISABLE_TELEMETRY": "1",
        }
        self._resources = str(cpus), str(memory_bytes)
        self._head, self.address = self._start(_HEAD, str(home))
        self._nodes: list[subprocess.Popen[str]] = []
        for _ in range(nodes):
            self.add_node()

    def _start(self, program: str, *arguments: str) -> tuple[subprocess.Popen[str], str]:
        """Return a node's process, and the line that it prints once it is up."""
        command = [sys.executable, "-c", program, *arguments]
        environment = os.environ | self.environment
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        assert process.stdout
        line = process.stdout.readline().strip()
        if not line:
            raise RuntimeError("a Ray node did not start")
        return process, line

    def add_node(self) -> None:
        process, _ = self._start(_NODE, self.address, *self._resources)
        self._nodes.append(process)

    def kill_node_of(self, pid: int) -> None:
        [node] = [node for node in self._nodes if pid in _process_tree(node.pid)]
        self._nodes.remove(node)
        _kill(node)

    def kill(self) -> None:
        while self._nodes:
            _kill(self._nodes.pop())
        if self._head.returncode is None:
            _kill(self._head)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._folder.cleanup()

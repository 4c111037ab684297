"""A real Ray cluster on the loopback address, whose nodes can be killed."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from folders import ROOT, SUPPORT
from processes import descendants_of, kill_all

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Despite its name, this keeps Ray from finding its own address through a socket to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@dataclass
class Node:
    process: subprocess.Popen
    number: int  # its processes have this in TEST_NODE
    id: str = ""

    @property
    def pids(self):
        return descendants_of(self.process.pid)

    def kill(self):
        if self.process.returncode is None:
            kill_all(self.pids | {self.process.pid})
            self.process.communicate()


class Cluster:
    """Its head has no CPUs. Drivers attach there, so any other node may die."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # short, because it holds sockets
        self.address, self.nodes = None, []

    def __enter__(self):
        try:
            self.add_nodes({"cpus": 0})
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def alive(self):
        return [node for node in self.nodes if node.process.returncode is None]

    def add_nodes(self, *settings):
        nodes = [self._start(**each) for each in settings]
        for node in nodes:
            announced = node.process.stdout.readline().split()
            assert announced, (self.folder / "nodes.log").read_text()
            self.address, node.id = announced
        return nodes

    def _start(self, cpus=1, gpus=0, threads=1):
        """`threads` is part of a CPU target's identity, so it stands in for another model."""
        environment = {"PYTHONPATH": f"{ROOT}:{SUPPORT}", "METASCHED_CPU_THREADS": str(threads)}
        environment["TEST_NODE"] = str(len(self.nodes))
        arguments = [self.folder, cpus, gpus, *filter(None, [self.address])]
        with open(self.folder / "nodes.log", "a") as log:
            process = subprocess.Popen(
                [sys.executable, SUPPORT / "ray_node.py", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | ENVIRONMENT | {"TMPDIR": str(self.folder)} | environment,
                start_new_session=True,
            )
        self.nodes.append(Node(process, len(self.nodes)))
        return self.nodes[-1]

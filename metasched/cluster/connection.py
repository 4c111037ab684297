"""Joins a running cluster. This never starts one, and contacts nothing but the address given."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from metasched.errors import InputError, MetaschedError, TuningError, summary

_CONNECT_SECONDS = 5
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
# While connecting. Ray has no options for these.
_REPLACED = {
    # It would swap a loopback address for the one that a socket to a public DNS server gets,
    "ray_constants.ENABLE_RAY_CLUSTER": False,
    # publish our command line, where a database's URL can hold a password,
    "utils.get_entrypoint_name": lambda: "metasched",
    # and announce dead workers on stdout, in the middle of `--json`.
    "worker.listen_error_messages": lambda *_: None,
}


class _Connection:
    """Ray has one for each process, which tuners share."""

    lock = threading.Lock()
    users = 0
    ours = False  # as opposed to the program's own `ray.init`


@contextmanager
def connected(address: str) -> Iterator[None]:
    endpoint = _endpoint(address)
    ray = _import_ray()
    with _Connection.lock:
        if not ray.is_initialized():
            _connect(ray, address, endpoint)
            _Connection.ours = True
        elif endpoint and not _leads_to(endpoint, current := ray.get_runtime_context().gcs_address):
            raise InputError(f"this process is connected to the Ray cluster at {current}; use ray='auto'")
        _Connection.users += 1
    try:
        yield
    finally:
        with _Connection.lock:
            _Connection.users -= 1
            if _Connection.ours and not _Connection.users:
                _Connection.ours = False
                ray.shutdown()


def _endpoint(address: object) -> tuple[str, int] | None:
    """None for `auto`."""
    if address == "auto":
        return None
    if isinstance(address, str) and (match := _ADDRESS.fullmatch(address)) and 0 < int(match["port"]) < 2**16:
        return match["ipv6"] or match["host"], int(match["port"])
    raise InputError(
        f"a Ray address is HOST:PORT of a running cluster's head, or auto, not {address!r}; "
        "join this machine to the cluster with `ray start --address=HOST:PORT --num-cpus=0`"
    )


def _leads_to(endpoint: tuple[str, int], current: str) -> bool:
    head = _endpoint(current)
    if head is None or head[1] != endpoint[1]:
        return False
    try:
        hosts = {found[4][0] for found in socket.getaddrinfo(*endpoint)}
    except OSError:
        return False
    return bool(hosts & {head[0], "127.0.0.1", "::1"})


def _import_ray() -> Any:
    # Otherwise any call that comes after the disconnection would start a cluster.
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise MetaschedError("a cluster needs Ray; install the ray extra: pip install '.[ray]'") from error
    return ray


@contextmanager
def _with_replacements(ray: Any) -> Iterator[None]:
    """Without one of them a password could be published, so a Ray that lacks it is refused."""
    with ExitStack() as replaced:
        for name, value in _REPLACED.items():
            try:
                replaced.enter_context(mock.patch(f"ray._private.{name}", value))
            except (AttributeError, ImportError) as error:
                raise MetaschedError(
                    f"metasched needs ray._private.{name}, which Ray {ray.__version__} lacks; "
                    "upgrade metasched, or install an earlier Ray"
                ) from error
        yield


def _connect(ray: Any, address: str, endpoint: tuple[str, int] | None) -> None:
    if endpoint:
        try:
            socket.create_connection(endpoint, _CONNECT_SECONDS).close()  # Ray would try for minutes
        except (OSError, UnicodeError) as error:
            raise InputError(f"no Ray cluster answers at {address} ({error}); check `ray status`") from error
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with _with_replacements(ray):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise InputError(f"the Ray cluster at {address} refuses this process: {summary(error)}") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise TuningError(
            f"cannot join the Ray cluster at {address} ({summary(error)}). This machine must be one of its "
            "nodes, with the same Ray and Python: `ray start --address=HOST:PORT --num-cpus=0`"
        ) from error
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray installs its own

"""Whether this process is a fork of the one that imported metasched."""

import os

_FIRST_PROCESS = os.getpid()


def was_forked() -> bool:
    return os.getpid() != _FIRST_PROCESS

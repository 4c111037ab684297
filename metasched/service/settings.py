"""How a server is set up, checked before it listens."""

import re
from dataclasses import dataclass, field

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.remote.access import TOKEN_VARIABLE, checked_token, ip_address, is_loopback

DEFAULT_PORT = 8642
PAGE_LIMIT = 1000
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Limits:
    """A request past any of these is refused at once."""

    body_bytes: int = 1 << 20
    workloads: int = 1000  # in a job
    trials: int = 10_000  # for a workload
    queue: int = 1000  # jobs that wait

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole_number(f"the limit on {name}", value)


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    lease_seconds: float = 15
    limits: Limits = Limits()
    connections: int = 1000  # open at once
    request_seconds: float = 10  # for a client to send a whole request

    def __post_init__(self) -> None:
        whole_number("the port", self.port, least=0, most=65535)
        whole_number("the limit on connections", self.connections)
        if self.lease_seconds < 2:
            raise InputError("a lease must last at least 2s, or it would run out between heartbeats")
        for name in self.allowed_hosts:
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) or ip_address(name)):
                raise InputError(f"--allow-host takes a name without scheme or port, not {name!r}")
        if self.token is not None and len(checked_token(self.token)) < _SHORTEST_TOKEN:
            raise InputError(
                f"the token needs at least {_SHORTEST_TOKEN} characters; `openssl rand -hex 24` makes one"
            )
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"other machines could reach {self.host!r}, so it needs a token; "
                f"set ${TOKEN_VARIABLE}, or leave out --host"
            )

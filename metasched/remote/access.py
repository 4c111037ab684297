"""The rules on tokens and addresses that a server and its clients share."""

import ipaddress
import re

from metasched.errors import InputError

TOKEN_VARIABLE = "METASCHED_TOKEN"


def checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError("a token is made of printable ASCII characters, without spaces")
    return token


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Without asking DNS, whose answer can change."""
    return address.is_loopback if (address := ip_address(host)) else host.lower() == "localhost"

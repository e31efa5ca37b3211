"""Tells whether two URLs lead to one server."""

import ipaddress
import socket
from functools import lru_cache
from typing import NamedTuple

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    host: str  # in lower case
    port: int | None  # None for the scheme's default
    prefix: str


def _resolve(host: str) -> set[str]:
    found = (str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return {_LOOPBACK_FOR.get(ip, ip) for ip in found}


def _is_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


def _is_local(ip: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


@lru_cache
def _is_one_host(first: str, second: str) -> bool | None:
    ours, theirs = _resolve(first), _resolve(second)
    if ours & theirs:
        # A proxy may route by name, but a search domain only lengthens a name.
        short, long = sorted((first, second), key=len)
        return None if _is_name(first) and _is_name(second) and not long.startswith(f"{short}.") else True
    # A server may listen on all of this machine's addresses, or on only one.
    return None if any(map(_is_local, ours)) and any(map(_is_local, theirs)) else False


def is_one_server(first: Address, second: Address) -> bool | None:
    """None if the addresses leave it open. Names are looked up only when nothing else differs."""
    if (first.port, first.prefix) != (second.port, second.prefix):
        return False
    try:
        return first.host == second.host or _is_one_host(first.host, second.host)
    except (OSError, UnicodeError):
        return False

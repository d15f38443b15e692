"""Who may reach the server: the rule for listening without a key, and the names that it answers to."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase

from v41.errors import InputError

_HOST_HEADER = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+?)\.?)(?::[0-9]*)?")
_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_LOOPBACK_NAMES = ("localhost", "*.localhost")


def check_exposure(host: str, *, has_key: bool, no_api_key: bool) -> None:
    if has_key and no_api_key:
        raise InputError("--no-api-key is set, but so is a key, by --api-key, VLLM_API_KEY or the config; drop one")
    if not (has_key or no_api_key or is_loopback(host)):
        raise InputError(
            f"--host {host} is not a loopback address, so anyone who can reach it could use this server. "
            "Set a key with VLLM_API_KEY or --api-key, or pass --no-api-key if that is what you want"
        )


def is_loopback(host: str) -> bool:
    """Whether a socket that is bound to this address or name can be reached from this machine alone."""
    try:
        found = socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError):
        return False
    return all(_is_loopback_address(str(address[0])) for *_, address in found)


def host_patterns(raw: object) -> tuple[str, ...]:
    """The validator of `allowed_hosts`. It takes a list, and names with commas or spaces between them."""
    text = " ".join(map(str, raw)) if isinstance(raw, list | tuple) else str(raw)
    patterns = tuple(word.strip("[]\"'").removesuffix(".") for word in text.lower().replace(",", " ").split())
    if not all(_PATTERN.fullmatch(pattern) or _address(pattern) for pattern in patterns):
        raise ValueError("host names without a scheme or a port, such as box.lan,*.example.com")
    return patterns


def is_allowed_host(header: str, patterns: Sequence[str], *, any_address: bool) -> bool:
    """Whether a Host header names loopback or matches a pattern. It asks no DNS, which a web page can control."""
    if not (match := _HOST_HEADER.fullmatch(header.lower())):
        return "*" in patterns
    host = match["address"] or match["name"]
    if _is_loopback_address(host) or (any_address and _address(host)):
        return True
    return any(fnmatchcase(host, pattern) for pattern in (*_LOOPBACK_NAMES, *patterns))


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, ipaddress.IPv6Address) else address


def _is_loopback_address(text: str) -> bool:
    return (address := _address(text)) is not None and address.is_loopback

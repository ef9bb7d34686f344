"""Helpers that inspect a stack's processes: which are alive, and where they listen."""

from contextlib import suppress
from ipaddress import ip_address

import psutil


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def address(text):
    """Parse an IP address, unwrapping one that is IPv4 mapped into IPv6."""
    parsed = ip_address(text)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def listening(processes):
    """List the addresses of these processes' listening TCP sockets and bound UDP ones."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            ends = [end for end in process.net_connections("inet") if end.status in ("LISTEN", "NONE") and end.laddr]
            found += [address(end.laddr.ip) for end in ends]
    return found

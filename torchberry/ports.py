"""The sockets that the command listens on, and the ports that it gives TorchServe."""

import contextlib
import errno
import ipaddress
import os
import socket

from torchberry.problems import CommandError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    return host == "localhost" or ipaddress.ip_address(host).is_loopback


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        address = ipaddress.ip_address(LOOPBACK if host == "localhost" else host)
    except ValueError:
        raise CommandError(f"--host takes an IP address or localhost, not {host!r}.") from None
    if not address.is_loopback:
        raise CommandError(f"torchberry checks no caller, so --host must be loopback, not {host}.")
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(address), port), family=family, backlog=2048)
    except OSError as problem:
        if problem.errno == errno.EADDRINUSE:
            raise CommandError(f"Port {port} is in use. Choose another with {flag}.") from None
        reason = os.strerror(problem.errno or 0)
        raise CommandError(f"Cannot listen on {host}, port {port}: {reason}.") from None


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]

"""No client reaches anything but the servers under test, be it for traces, prices or updates."""

import os
import sys

import pytest

strays = []


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if os.fsdecode(host or "") != "127.0.0.1":
        strays.append(host)
        raise PermissionError(f"{host} is not under test")


sys.addaudithook(refuse_other_hosts)


@pytest.fixture(autouse=True)
def no_other_host():
    """A client may swallow the refusal."""
    yield
    assert strays == []

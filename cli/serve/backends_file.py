"""Reads the file of `--backends`."""

import ssl
import tomllib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from torchberry.cli.ports import is_loopback
from torchberry.cli.terminal import CommandError
from torchberry.gateway.backend import Address


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    inference: str
    management: str
    key_file: str
    tls: bool | None = None
    ca_file: str | None = None
    renew_keys: bool = False


class _File(msgspec.Struct, forbid_unknown_fields=True):
    backend: list[_Table]


@dataclass(frozen=True)
class Remote:
    address: Address
    renew_keys: bool


def read_backends(file: Path) -> list[Remote]:
    file = file.expanduser().absolute()
    try:
        tables = msgspec.convert(tomllib.loads(file.read_text("utf-8-sig")), _File).backend
        remotes = [Remote(_address(table, file.parent), table.renew_keys) for table in tables]
    except UnicodeError:
        raise CommandError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, msgspec.ValidationError) as problem:
        raise CommandError(f"{file}: {problem}.") from None
    if not remotes:
        raise CommandError(f"{file} has no [[backend]].")
    if len({remote.address.inference for remote in remotes}) < len(remotes):
        raise CommandError(f"{file} has the same backend twice.")
    return remotes


def _address(table: _Table, folder: Path) -> Address:
    inference, management = table.inference.strip(), table.management.strip().rstrip("/")
    grpc, http = urlsplit(f"//{inference}"), urlsplit(management)
    if grpc.netloc != inference or not grpc.hostname or not grpc.port:
        raise ValueError(f'inference takes "HOST:PORT", not "{inference}"')
    if http.scheme not in ("http", "https") or not http.hostname or http.port == 0:
        raise ValueError(
            f'management takes an address like "https://HOST:8081", not "{management}"'
        )
    secure = http.scheme == "https"
    local = is_loopback(grpc.hostname) and is_loopback(http.hostname)
    if not (secure or local or table.tls is False):
        raise ValueError(
            f"prompts and keys would travel to {inference} in the clear. "
            "Give management an https:// address, or set tls = false"
        )
    key_file = folder / Path(table.key_file.strip()).expanduser()
    if key_file.is_dir():
        raise ValueError(f'key_file takes the path of a key_file.json, not "{table.key_file}"')
    ca_file = folder / Path(table.ca_file.strip()).expanduser() if table.ca_file else None
    if ca_file:
        try:
            ssl.create_default_context(cafile=ca_file)
        except OSError:
            raise ValueError(f"{ca_file} is not a file of PEM certificates") from None
    tls = secure if table.tls is None else table.tls
    return Address(inference, management, key_file, tls, ca_file)

"""TorchServe's key file."""

from datetime import datetime
from pathlib import Path

import msgspec


class Key(msgspec.Struct, frozen=True):
    key: str
    expires: datetime | None = msgspec.field(default=None, name="expiration time")

    @property
    def header(self) -> str:
        return f"Bearer {self.key}"


class Keys(msgspec.Struct, frozen=True):
    inference: Key
    management: Key
    api: Key = msgspec.field(name="API")
    """It renews the other two, and never expires."""


def read_keys(file: Path) -> Keys | None:
    """None while TorchServe has not written the file, or is writing it again."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=Keys)
    except (OSError, msgspec.DecodeError):
        return None

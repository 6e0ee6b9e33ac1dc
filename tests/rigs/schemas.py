"""Schemas as Pydantic and Zod emit them, and some that are too costly to compile.

zod_schemas.json is what Zod 4 and zod-to-json-schema emit for some schemas of our own.
"""

import datetime
import enum
import ipaddress
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import UUID4, BaseModel, Field, IPvAnyAddress, SecretStr

Short = Annotated[str, Field(max_length=5)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "wolf"]
    friend: "Dog | None" = None


class Owner(BaseModel):
    """Someone with a pet."""

    name: Short = Field(title="Name", examples=["Ann"])
    pet: Cat | Dog = Field(discriminator="kind")
    colour: Colour = Field(Colour.RED, description="A favourite", deprecated=True)
    share: float = Field(gt=0, lt=1)
    pair: tuple[bool, Literal[1, 2]]
    marks: dict[Colour, bool]
    code: str | None = Field(None, pattern=r"^[A-Z]\d{2}$")


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    clock: datetime.time
    any_id: uuid.UUID
    random_id: UUID4
    address: ipaddress.IPv4Address
    any_address: IPvAnyAddress
    secret: SecretStr = Field(max_length=3)


class Tree(BaseModel):
    label: Short
    children: list["Tree"] = Field([], max_length=2)


MODELS = {model.__name__: model for model in (Owner, Formats, Tree)}
SCHEMAS = {
    **json.loads(Path(__file__).with_name("zod_schemas.json").read_text()),
    **{name: model.model_json_schema() for name, model in MODELS.items()},
    "any object": {"type": "object"},
    "a bare number": {"type": "integer", "minimum": -5, "maximum": 120},
    "a key beside a reference": {
        "$defs": {"a": {"type": "object", "properties": {"a": {"const": 1}}}},
        "$ref": "#/$defs/a",
        "properties": {"b": {"type": "null"}},
        "required": ["a", "b"],
    },
    "properties named as keywords": {
        "type": "object",
        "properties": {name: {"type": "boolean"} for name in ("title", "format", "not", "oneOf")},
        "required": ["title", "format", "not", "oneOf"],
    },
    "older Zod's email": {
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9]+\.)+[a-z]{2,}$",
    },
}


BOMB = {
    "$defs": {
        f"d{i}": {
            "allOf": [
                {"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]},
                {"$ref": f"#/$defs/d{i + 1}"},
            ]
        }
        for i in range(40)
    }
    | {"d40": {"type": "object"}},
    "$ref": "#/$defs/d0",
}
CHAIN = {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}}

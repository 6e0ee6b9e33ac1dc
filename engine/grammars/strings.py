"""Restates a string's `format` and `pattern` where llguidance's own would be lax, or refused."""

from typing import Any

_YEAR = "[1-9][0-9]{3}"
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([1-9][0-9]{_LEAP}|([2468][048]|[13579][26])00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?"
_DOMAIN = rf"({_LABEL}\.){{1,4}}[a-z]{{2,12}}"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?"

# Each is within its standard, and within what Pydantic and Zod then check: a day that exists, an
# address with a domain, a UUID with a version.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+-]{{1,20}}(\.[A-Za-z0-9_+-]{{1,20}}){{0,2}}@{_DOMAIN}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "uuid": _UUID % "[1-8]",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "base64": _BASE64,
    "byte": _BASE64,
}
WITHOUT_RULES = ("binary", "password", "path", "int32", "int64", "float", "double")
LEFT_TO_LLGUIDANCE = ("duration", "ipv4", "ipv6", "uri")
NARROWER = {"uri-reference": "uri", "iri": "uri", "ipvanyaddress": "ipv4", "name-email": "email"}

# llguidance has no look-ahead. Zod and Pydantic open patterns with these; each is restated as a
# second pattern, which allows nothing that the look-ahead forbids.
LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)": r"^[^.]+(\.[^.]+)*$",
    r"^(?=.{1,253}\.?$)": "^.{1,253}$",
    r"^(?!^[-+.]*$)": "[0-9]",
}
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def further_patterns(schema: dict[str, Any]) -> list[str]:
    """Takes out of the schema what the patterns returned stand for."""
    further = []
    name, pattern = str(schema.get("format")), schema.get("pattern")
    if name in NARROWER:
        name = schema["format"] = NARROWER[name]
    if name in FORMATS:
        further.append(f"^{FORMATS[name]}$")
    # Beside a pattern, Zod's own formats (cuid2, starts_with...) only give that pattern a name.
    if name in FORMATS or name in WITHOUT_RULES or (pattern and name not in LEFT_TO_LLGUIDANCE):
        schema.pop("format", None)
    if schema.get("contentEncoding") == "base64" and name not in FORMATS:
        further.append(f"^{_BASE64}$")
    if name == "duration" and pattern == ZOD_DURATION:
        del schema["pattern"]
    for opening, restated in LOOK_AHEADS.items():
        if isinstance(pattern, str) and pattern.startswith(opening):
            schema["pattern"] = "^" + pattern.removeprefix(opening)
            further.append(restated)
    return further

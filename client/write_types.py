"""Writes src/schema.d.ts: the inputs and enums of schema.graphql that the client takes or gives."""

from pathlib import Path

import graphql

HERE = Path(__file__).parent
ROOTS = ["ChatInput", "CompletionInput", "ErrorCode", "FinishReason"]
SCALARS = {
    "Int": "number",
    "Float": "number",
    "Boolean": "boolean",
    "UInt64": "string | number",
    "JSON": "unknown",
}


def declarations() -> str:
    schema = graphql.build_schema((HERE.parent / "schema.graphql").read_text())
    names = list(ROOTS)

    def spelled(type: graphql.GraphQLType) -> str:
        type = graphql.get_nullable_type(type)
        if graphql.is_list_type(type):
            return f"Array<{spelled(type.of_type)}>"
        if graphql.is_scalar_type(type):
            return SCALARS.get(type.name, "string")
        if type.name not in names:
            names.append(type.name)
        return type.name

    lines = ["// Written from schema.graphql by `make stubs`."]
    for name in names:  # it grows meanwhile
        type = schema.type_map[name]
        if graphql.is_enum_type(type):
            values = " | ".join(f'"{value}"' for value in type.values)
            lines += ["", f"export type {name} = {values};"]
            continue
        lines += ["", f"export interface {name} {{"]
        for key, field in type.fields.items():
            mark = "" if graphql.is_non_null_type(field.type) else "?"
            lines.append(f"  {key}{mark}: {spelled(field.type)};")
        lines.append("}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    (HERE / "src/schema.d.ts").write_text(declarations())

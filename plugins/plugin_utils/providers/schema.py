"""Validate JSON from a provider's API or config file against a schema, naming the first field that is wrong.

Data is validated where it enters Muster. A KeyError or TypeError after that is Muster's own bug, and is not caught.

A schema lists only the fields that Muster reads, so that an API can add others. It is one of:

    str, int, bool                  a value of that type
    float                           any number
    Decimal                         a number, or a string that holds one
    None                            null
    [schema]                        a list
    {"id": schema, "tag?": schema}  an object; a field with `?` may be missing or null, and `*` is every field
    (schema, schema)                either
"""

import contextlib
from decimal import Decimal, InvalidOperation
from typing import Any

Schema = type | None | list["Schema"] | dict[str, Any] | tuple["Schema", ...]

_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    Decimal: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class SchemaError(Exception):
    """The message names the field and never quotes its value, which may be a secret."""


def validate(value: Any, schema: Schema, path: str = "") -> None:
    choices = schema if isinstance(schema, tuple) else (schema,)
    matching = [choice for choice in choices if _has_type(value, _type_of(choice))]
    if not matching:
        expected = " or ".join(_TYPE_NAMES[_type_of(choice)] for choice in choices)
        subject = f"`{path}`" if path else "the top level"
        raise SchemaError(f"{subject} is {_TYPE_NAMES.get(type(value), 'of another type')}, but must be {expected}")
    schema = matching[0]
    if isinstance(schema, list):
        for index, item in enumerate(value):
            validate(item, schema[0], f"{path}[{index}]")
    elif isinstance(schema, dict):
        for key, field_schema in schema.items():
            for name in value if key == "*" else [key.removesuffix("?")]:
                field_path = f"{path}.{name}" if path else name
                if key.endswith("?") and value.get(name) is None:
                    continue
                if name not in value:
                    raise SchemaError(f"`{field_path}` is missing")
                validate(value[name], field_schema, field_path)


def _type_of(schema: Schema) -> type:
    return schema if isinstance(schema, type) else type(schema)


def _has_type(value: Any, expected: type) -> bool:
    if expected is Decimal:
        with contextlib.suppress(InvalidOperation):
            return Decimal(str(value)).is_finite()
        return False
    if isinstance(value, bool):  # Python counts it as an int
        return expected is bool
    return isinstance(value, (int, float) if expected is float else expected)

"""Read provider credentials from the environment and the vendors' config files, without ever printing them."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from ansible.module_utils.common.yaml import yaml_load

from ...module_utils.common.errors import MusterError
from .http import Api
from .schema import Schema, SchemaError, validate


def from_environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def read_yaml(path: Path, schema: Schema) -> dict[str, Any]:
    return _read(path, "YAML", yaml_load, schema)


def read_toml(path: Path, schema: Schema) -> dict[str, Any]:
    return _read(path, "TOML", lambda data: tomllib.loads(data.decode("utf-8-sig")), schema)


def clean_token(secret: object, origin: str) -> str:
    token_text = str(secret).strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]+", token_text):
        raise MusterError(f"{origin} holds spaces or other characters that no token has. Give the token alone.")
    return token_text


def with_token(service: str, url: str, token: object, origin: str, advice: Mapping[int, str]) -> Api:
    token_text = clean_token(token, origin)
    return Api(service, url, lambda *_: {"Authorization": f"Bearer {token_text}"}, (token_text,), advice)


def check_config(path: Path, value: Any, schema: Schema) -> None:
    try:
        validate(value, schema)
    except SchemaError as error:
        raise MusterError(f"In {path}, {error}. Fix it.") from None


def _read(path: Path, language: str, parse: Callable[[bytes], Any], schema: Schema) -> dict[str, Any]:
    """Parse a config file. A missing file counts as empty."""
    try:
        value = parse(path.read_bytes()) or {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise MusterError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        line = re.search(r"line \d+", str(error))  # the rest may quote a secret
        raise MusterError(f"{path} is not {language} in UTF-8{f': see {line[0]}' if line else ''}. Fix it.") from None
    check_config(path, value, schema)
    return value

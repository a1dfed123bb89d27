"""Credentials, from where each vendor's own tools keep them. No message repeats them."""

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


def from_environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def read_yaml(path: Path) -> dict[str, Any]:
    return _read(path, "YAML", yaml_load)


def read_toml(path: Path) -> dict[str, Any]:
    return _read(path, "TOML", lambda data: tomllib.loads(data.decode("utf-8-sig")))


def one_word(secret: object, place: str) -> str:
    word = str(secret).strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]+", word):
        raise MusterError(f"{place} holds spaces or other characters that no token has. Give the token alone.")
    return word


def with_token(service: str, url: str, token: object, place: str, advice: Mapping[int, str]) -> Api:
    word = one_word(token, place)
    return Api(service, url, lambda *_: {"Authorization": f"Bearer {word}"}, (word,), advice)


def _read(path: Path, language: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """Empty where there is no file."""
    try:
        value = parse(path.read_bytes()) or {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise MusterError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        line = re.search(r"line \d+", str(error))  # the rest may quote a secret
        raise MusterError(f"{path} is not {language} in UTF-8{f': see {line[0]}' if line else ''}. Mend it.") from None
    if not isinstance(value, dict):
        raise MusterError(f"{path} must have keys and values. Mend it.")
    return value

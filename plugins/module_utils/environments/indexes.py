"""Read package index settings from pip's and uv's configuration, and pass them to uv, which ignores pip's."""

from __future__ import annotations

import configparser
import os
import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote, unquote, urlsplit

from ..common.errors import MusterError
from .url_credentials import secrets_in

# uv's variables for reaching an index. Its others are dropped: they would change the build but not its hash.
FORWARDED_VARIABLES = re.compile(
    r"UV_(INDEX_\w+_(USERNAME|PASSWORD)|INDEX_STRATEGY|HTTP_\w+|NATIVE_TLS|SYSTEM_CERTS|CONCURRENT_\w+"
    r"|PYTHON_INSTALL_MIRROR|PYTHON_DOWNLOADS)"
)


class Indexes(TypedDict):
    """The index settings from one source: a requirements file, the controller or the node."""

    index: str  # in place of PyPI, or empty
    extra: list[str]
    find_links: list[str]
    no_index: bool
    trusted_hosts: list[str]
    certificates: str  # as PEM text, because the controller's file is not on the node
    variables: dict[str, str]


def no_indexes() -> Indexes:
    return Indexes(index="", extra=[], find_links=[], no_index=False, trusted_hosts=[], certificates="", variables={})


def machine_indexes(env: Mapping[str, str]) -> Indexes:
    """Read this machine's settings. uv's variables override pip's variables, which override pip's files."""
    pip = _pip_settings(env)
    uv_extra = f"{env.get('UV_INDEX', '')} {env.get('UV_EXTRA_INDEX_URL', '')}".split()
    pip_extra = pip.get("extra-index-url", "").split()
    links = [*env.get("UV_FIND_LINKS", "").split(","), *pip.get("find-links", "").split()]
    variables = {name: value for name, value in env.items() if FORWARDED_VARIABLES.fullmatch(name)}
    if pip_extra and not uv_extra:
        search_like_pip(variables)
    bundles = {Path(name).expanduser() for name in (pip.get("cert"), env.get("SSL_CERT_FILE")) if name}
    return Indexes(
        index=as_url(env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or pip.get("index-url", "")),
        extra=[as_url(location) for location in uv_extra + pip_extra],
        find_links=[as_url(location.strip()) for location in links if location.strip()],
        no_index=pip.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        trusted_hosts=f"{env.get('UV_INSECURE_HOST', '')} {pip.get('trusted-host', '')}".split(),
        certificates="\n".join(path.read_text("ascii", "ignore") for path in sorted(bundles) if os.path.isfile(path)),
        variables=variables,
    )


def search_like_pip(variables: dict[str, str]) -> None:
    """Make uv take the best version from all indexes, as pip does. By default uv stops at the first index."""
    variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")


def _pip_settings(env: Mapping[str, str]) -> dict[str, str]:
    home = Path(env.get("HOME") or Path.home())
    files = [Path(folder, "pip/pip.conf") for folder in (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append(Path("/etc/pip.conf"))
    named = env.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        files = []
    elif os.path.exists(named):
        files.append(Path(named))
    else:
        files += [home / ".pip/pip.conf", Path(env.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")]
        files.append(home / "Library/Application Support/pip/pip.conf")
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        try:
            parser.read(file, "utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's message quotes the line, which may hold a password.
            raise MusterError(f"{file} is not a valid pip configuration. `pip config list` shows the fault.") from None
    settings = [
        item for section in ("global", "install") if parser.has_section(section) for item in parser.items(section)
    ]
    settings += [(name[4:], value) for name, value in env.items() if name.startswith("PIP_") and value]
    return {key.lower().replace("_", "-"): value.strip() for key, value in settings}


def as_url(location: str, start: Path | None = None) -> str:
    """Convert a path to a file URL, because uv splits values at spaces and commas. URLs are returned unchanged."""
    if not location or "://" in location:
        return location
    name, path = _split_index_name(location)
    return name + ((start or Path.cwd()) / Path(path).expanduser()).resolve().as_uri()


def _split_index_name(index: str) -> tuple[str, str]:
    """Split uv's `name=location` syntax. The name keeps its `=`, and is empty if there is none."""
    name = re.match(r"[\w.-]+=", index)
    return (name[0], index[name.end() :]) if name else ("", index)


def local_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def usable_here(given: Indexes) -> Indexes:
    """Return the settings without the local paths that do not exist on this machine."""

    def exists(location: str) -> bool:
        path = local_path(_split_index_name(location)[1])
        return path is None or os.path.exists(path)

    usable = given.copy()
    usable["index"] = given["index"] if exists(given["index"]) else ""
    usable["extra"] = list(filter(exists, given["extra"]))
    usable["find_links"] = list(filter(exists, given["find_links"]))
    if given["find_links"] and not usable["find_links"]:
        usable["no_index"] = False  # with no directories left, --no-index would find nothing
    return usable


def merged(sources: Sequence[Indexes]) -> Indexes:
    """Merge settings: lists are concatenated, and for single values the first source wins."""

    def joined(lists: Iterable[list[str]]) -> list[str]:
        return list(dict.fromkeys(item for items in lists for item in items))

    deciding = next((source for source in sources if source["index"] or source["no_index"]), no_indexes())
    return Indexes(
        index=deciding["index"],
        extra=joined(source["extra"] for source in sources),
        find_links=joined(source["find_links"] for source in sources),
        no_index=deciding["no_index"],
        trusted_hosts=joined(source["trusted_hosts"] for source in sources),
        certificates="\n".join(joined([source["certificates"]] for source in sources)).strip(),
        variables={name: value for source in reversed(sources) for name, value in source["variables"].items()},
    )


def index_url(index: str, variables: Mapping[str, str]) -> str:
    """Return an index's URL, with the credentials from its UV_INDEX_<NAME>_* variables."""
    name, url = _split_index_name(index)
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    login = ":".join(quote(variables.get(prefix + part, ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return url if login == ":" else url.replace("://", f"://{login}@", 1)


def secrets_of(given: Indexes) -> list[str]:
    passwords = [value for name, value in given["variables"].items() if name.endswith("_PASSWORD") and value]
    return passwords + secrets_in([given["index"], *given["extra"], *given["find_links"], *given["variables"].values()])


def uv_variables(given: Indexes, scratch: Path) -> dict[str, str]:
    """Return the settings as uv's environment variables, which keep passwords off the command line."""
    variables = {
        **given["variables"],
        "UV_FIND_LINKS": ",".join(given["find_links"]),
        "UV_INSECURE_HOST": " ".join(given["trusted_hosts"]),
    }
    if not given["no_index"]:
        variables.update(UV_DEFAULT_INDEX=given["index"], UV_INDEX=" ".join(given["extra"]))
    if given["certificates"]:
        # The file replaces uv's built-in certificates, so include the system's.
        system = ssl.get_default_verify_paths().cafile
        bundle = scratch / "certificates.pem"
        bundle.write_text(f"{given['certificates']}\n{Path(system).read_text('ascii', 'ignore') if system else ''}")
        variables["SSL_CERT_FILE"] = str(bundle)
    return {name: value for name, value in variables.items() if value}

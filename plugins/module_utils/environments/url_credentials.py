"""Separate credentials from URLs, so that the URLs can be stored, hashed, printed and put on a command line."""

from __future__ import annotations

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..common.errors import MusterError

# Maps `https://host:port` to `user:password`, percent-encoded as in a URL.
Logins = dict[str, str]

LOGIN_IN_URL = re.compile(r"(https?://)([^/\s\"']+)@([^/\s\"'?#]+)")


def without_logins(text: str) -> str:
    return LOGIN_IN_URL.sub(r"\1\3", text)


def logins_in(text: str) -> Logins:
    return {scheme + host: login for scheme, login, host in LOGIN_IN_URL.findall(text)}


def origin(url: str) -> str:
    parts = urlsplit(without_logins(url))
    return f"{parts.scheme}://{parts.netloc}"


def secrets_in(texts: Iterable[str]) -> list[str]:
    """Return the passwords in the texts' URLs. A user name without a password counts as a token."""
    logins = [login for text in texts for __, login, __ in LOGIN_IN_URL.findall(text)]
    passwords = {login.partition(":")[2] or login.rstrip(":") for login in logins}
    return sorted(passwords | {unquote(password) for password in passwords})


def basic_auth(login: str) -> str:
    user, __, password = login.partition(":")
    return "Basic " + base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


def git_environment(logins: Logins, base: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which git sends the credentials and never prompts."""
    env = {**base, "GIT_TERMINAL_PROMPT": "0"}
    for number, (site, login) in enumerate(logins.items(), int(env.get("GIT_CONFIG_COUNT", 0))):
        env[f"GIT_CONFIG_KEY_{number}"] = f"http.{site}/.extraHeader"
        env[f"GIT_CONFIG_VALUE_{number}"] = f"Authorization: {basic_auth(login)}"
        env["GIT_CONFIG_COUNT"] = str(number + 1)
    return env


def node_netrc() -> Path:
    return Path(os.environ.get("NETRC") or "~/.netrc").expanduser()


@contextlib.contextmanager
def netrc_in_memory(logins: Logins) -> Iterator[dict[str, str]]:
    """Yield variables that point uv at an in-memory netrc file, holding these credentials and the node's."""
    if not logins:
        yield {}
        return
    with open(os.memfd_create("netrc"), "w") as file:
        if node_netrc().is_file():
            print(node_netrc().read_text(), file=file)
        for site, login in logins.items():
            user, __, password = (re.sub(r'(["\\])', r"\\\1", unquote(part)) for part in login.partition(":"))
            print(f'machine {urlsplit(site).hostname} login "{user}" password "{password}"', file=file)
        file.flush()
        yield {"NETRC": f"/proc/{os.getpid()}/fd/{file.fileno()}"}


@contextlib.contextmanager
def masking(secrets: Iterable[str]) -> Iterator[None]:
    """Remove the secrets, and credentials in URLs, from any MusterError raised in the block."""
    try:
        yield
    except MusterError as error:
        text = without_logins(str(error))
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "********")
        raise MusterError(text) from None

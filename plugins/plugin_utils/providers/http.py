"""JSON over HTTP, for every provider that has an API."""

import http.client
import ipaddress
import json
import random
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit

from ansible.module_utils.urls import open_url

from ...module_utils.common.errors import MusterError

ATTEMPTS = 5
FIRST_WAIT = 0.25  # doubled after each attempt
MAX_WAIT = 60
TIMEOUT = 20
PASSING_FAULTS = {408, 500, 502, 503, 504}
NOT_FOUND = 404
RATE_LIMITED = 429


class ApiError(MusterError):
    """The service refused or failed. `status` is None if it gave no answer, and a write may then have taken effect."""

    def __init__(self, message: str, status: int | None = None, wait: float = 0, passing: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait
        self.passing = passing


@dataclass(frozen=True)
class Api:
    service: str  # for people: "SF Compute"
    url: str
    # Gives the credentials' headers for a method and a path with its query. Signatures expire, so each attempt asks.
    authorize: Callable[[str, str], dict[str, str]] = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)  # masked where an answer repeats them
    advice: Mapping[int, str] = field(default_factory=dict)  # by status

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.username or parts.password:
            raise MusterError("api_url must not hold a user name or a password.")
        if not parts.hostname or not (parts.scheme == "https" or (parts.scheme == "http" and self._on_loopback)):
            raise MusterError(
                f"api_url is {self.url}, but it must start with https://. Plain http:// would expose your "
                "credentials, so it is taken only for this machine's loopback."
            )

    @property
    def _on_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        *,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        missing_ok: bool = False,
    ) -> Any:
        """The answer's JSON, or None for an empty one and, with `missing_ok`, for a 404.

        A write that may have arrived is sent again only if it is `idempotent`. A rate limit means that it did not.
        """
        if pairs := {name: value for name, value in (query or {}).items() if value is not None}:
            path += "?" + urlencode(pairs, doseq=True)
        attempt = 0
        while True:
            try:
                return self._send(method, path, body, headers or {})
            except ApiError as error:
                if missing_ok and error.status == NOT_FOUND:
                    return None
                again = error.status == RATE_LIMITED or (error.passing and (idempotent or method == "GET"))
                if not again or error.wait > MAX_WAIT or attempt == ATTEMPTS - 1:
                    raise
                time.sleep(max(error.wait, FIRST_WAIT * 2**attempt * random.uniform(1, 1.5)))
                attempt += 1

    def _send(self, method: str, path: str, body: Any, headers: Mapping[str, str]) -> Any:
        asked = f"{method} {path.partition('?')[0]}"
        json_headers = {"Accept": "application/json"} | ({} if body is None else {"Content-Type": "application/json"})
        try:
            with open_url(
                self.url.rstrip("/") + path,
                method=method,
                data=None if body is None else json.dumps(body),
                headers={**json_headers, **headers, **self.authorize(method, path)},
                http_agent="muster",
                timeout=TIMEOUT,
                follow_redirects="none",  # urllib would take the credentials along, to any host
                use_netrc=False,
                use_proxy=not self._on_loopback,
            ) as response:
                answer = response.read()
        except HTTPError as error:
            raise self._refused(asked, error) from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            message = f"{self.service} did not answer at {self.url}: {reason}. Check your network and api_url."
            raise ApiError(
                self._masked(message), passing=not isinstance(reason, ssl.SSLCertVerificationError)
            ) from None
        try:
            return json.loads(answer) if answer else None
        except ValueError:
            raise ApiError(f"The answer of {self.url} to {asked} is not JSON. Check api_url and any proxy.") from None

    def _refused(self, asked: str, error: HTTPError) -> ApiError:
        status = error.code
        retry_after = error.headers.get("Retry-After", "").strip()
        wait = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else 0
        if status in self.advice:
            advice = self.advice[status]
        elif 300 <= status < 400:
            advice = "Redirects are not followed, to keep your credentials from other hosts. Check api_url."
        elif status == RATE_LIMITED or status in PASSING_FAULTS:
            advice = f"Try again in {wait:g} s." if wait else "Try again later."
        else:
            advice = ""
        said = self._masked(_explanation(error))[:300].rstrip(".")
        message = f"{self.service} answered {asked} with {status} ({said}). {advice}".strip()
        return ApiError(message, status, wait, status in PASSING_FAULTS)

    def _masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "********")
        return text


def segment(name: str) -> str:
    """A name or an id as one part of a path."""
    return quote(name, safe="")


def _explanation(error: HTTPError) -> str:
    """The `message` of a JSON error, at its top or under `error`, or the first `msg` under `detail`."""
    try:
        value = json.loads(error.read())
        return " ".join(str(value.get("error", value).get("message") or value["detail"][0]["msg"]).split())
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
        return str(error.reason)

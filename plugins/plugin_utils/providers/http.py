"""HTTP client for the providers' JSON APIs, with retries and masking of secrets."""

import contextlib
import http.client
import ipaddress
import json
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit

from ansible.module_utils.urls import open_url
from ansible.utils.display import Display

from ...module_utils.common.errors import MusterError
from .schema import Schema, SchemaError, validate

ATTEMPTS = 5
FIRST_WAIT = 0.25  # doubled after each attempt
MAX_WAIT = 60
RATE_LIMIT_TIMEOUT = 300  # the total wait for one request that is rate-limited
QUIET_WAIT = 5  # a rate limit that takes longer is announced
MAX_EXPLANATION = 500
TIMEOUT = 20
TRANSIENT_STATUSES = {408, 500, 502, 503, 504}
FORBIDDEN = 403
NOT_FOUND = 404
CONFLICT = 409
RATE_LIMITED = 429


class ApiError(MusterError):
    """A failed API request. `status` is None if no response came, in which case a write may have taken effect."""

    def __init__(self, message: str, status: int | None = None, wait: float = 0, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait
        self.transient = transient


def is_transient(error: MusterError) -> bool:
    """Return whether the same request may succeed later."""
    return isinstance(error, ApiError) and (error.transient or error.status == RATE_LIMITED)


@dataclass(frozen=True)
class Api:
    service: str  # the name in messages, such as "SF Compute"
    url: str
    # Returns the auth headers for a method and a path. Called for each attempt, because signatures expire.
    authorize: Callable[[str, str], dict[str, str]] = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)  # masked in error messages
    advice: Mapping[int, str] = field(default_factory=dict)  # what to tell the user, by HTTP status

    def __post_init__(self) -> None:
        check_api_url(self.url)

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        *,
        schema: Schema = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        missing_ok: bool = False,
    ) -> Any:
        """Return the response's JSON, validated against `schema`. Without a schema, the response is discarded.

        With `missing_ok`, a 404 returns None. A write that may have taken effect is retried only if it is
        `idempotent`. One that was rate-limited had no effect, so it is always retried.
        """
        route = f"{method} {path}"
        if pairs := {name: value for name, value in (query or {}).items() if value is not None}:
            path += "?" + urlencode(pairs, doseq=True)
        attempt, waited = 0, 0.0
        while True:
            try:
                response = self._send(method, path, body, headers or {})
            except ApiError as error:
                if missing_ok and error.status == NOT_FOUND:
                    return None
                pause = max(error.wait, min(FIRST_WAIT * 2**attempt * random.uniform(1, 1.5), MAX_WAIT))
                attempt, waited = attempt + 1, waited + pause
                if error.status == RATE_LIMITED:
                    retry = waited <= RATE_LIMIT_TIMEOUT
                else:
                    safe = idempotent or method == "GET"
                    retry = error.transient and safe and attempt < ATTEMPTS and pause <= MAX_WAIT
                if not retry:
                    raise
                if error.status == RATE_LIMITED and waited > QUIET_WAIT:
                    # Not on stdout, where ansible-inventory prints its JSON.
                    Display().display(f"  Waiting {pause:.0f} s for the rate limit of {self.service}.", stderr=True)
                time.sleep(pause)
            else:
                return None if schema is None else self.validated(response, schema, route)

    def validated(self, response: Any, schema: Schema, route: str) -> Any:
        try:
            validate(response, schema)
        except SchemaError as error:
            raise MusterError(
                f"The answer from {self.service} to {route} is not of the form that Muster knows: {error}. Check "
                "api_url, upgrade Muster, or use the vendor's own tools and list the nodes with `source: hosts`."
            ) from None
        return response

    def _send(self, method: str, path: str, body: Any, headers: Mapping[str, str]) -> Any:
        route = f"{method} {path.partition('?')[0]}"
        json_headers = {"Accept": "application/json"} | ({} if body is None else {"Content-Type": "application/json"})
        try:
            with open_url(
                self.url.rstrip("/") + path,
                method=method,
                data=None if body is None else json.dumps(body),
                headers={**json_headers, **headers, **self.authorize(method, path)},
                http_agent="muster",
                timeout=TIMEOUT,
                follow_redirects="none",  # urllib would forward the credentials to any host
                use_netrc=False,
                use_proxy=not _is_loopback(urlsplit(self.url).hostname),
            ) as response:
                answer = response.read()
        except HTTPError as error:
            raise self._http_error(route, error) from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            message = f"{self.service} did not answer at {self.url}: {reason}. Check your network and api_url."
            raise ApiError(
                self._masked(message), transient=not isinstance(reason, ssl.SSLCertVerificationError)
            ) from None
        try:
            return json.loads(answer) if answer else None
        except ValueError:
            raise ApiError(f"The answer of {self.url} to {route} is not JSON. Check api_url and any proxy.") from None

    def _http_error(self, route: str, error: HTTPError) -> ApiError:
        status, body = error.code, _error_body(error)
        retry_after = error.headers.get("Retry-After", "").strip() or _bucket_width(body)
        wait = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else 0
        if status in self.advice:
            advice = self.advice[status]
        elif 300 <= status < 400:
            advice = "Redirects are not followed, to keep your credentials from other hosts. Check api_url."
        elif status == RATE_LIMITED or status in TRANSIENT_STATUSES:
            advice = f"Try again in {wait:g} s." if wait else "Try again later."
        else:
            advice = ""
        explanation = self._masked(_explanation(body) or str(error.reason))[:MAX_EXPLANATION].rstrip(".")
        message = f"{self.service} answered {route} with {status} ({explanation}). {advice}".strip()
        return ApiError(message, status, wait, status in TRANSIENT_STATUSES)

    def _masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "********")
        return text


def check_api_url(url: str) -> None:
    """Refuse an address that holds credentials, or that would send them unencrypted."""
    if re.search("[@?#]", url):
        raise MusterError("api_url must not hold a user name, a password or a query.")
    try:
        parts = urlsplit(url)
        host, __ = parts.hostname, parts.port
    except ValueError as error:
        raise MusterError(f"api_url is not a URL: {error}.") from None
    if not host or not (parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(host))):
        raise MusterError(
            f"api_url is {url}, but it must start with https://. Plain http:// would expose your credentials, so it is "
            "accepted only on loopback."
        )


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def segment(name: str) -> str:
    """Quote a name or an id for use as one segment of a URL path."""
    return quote(name, safe="")


@contextlib.contextmanager
def if_readable() -> Iterator[None]:
    """Skip a look-up that is only a precaution, if the credentials may not make it or the route is gone."""
    try:
        yield
    except ApiError as error:
        if error.status not in (FORBIDDEN, NOT_FOUND):
            raise


def _error_body(error: HTTPError) -> dict[str, Any]:
    try:
        body = json.loads(error.read())
    except (OSError, http.client.HTTPException, ValueError):
        return {}
    if not isinstance(body, dict):
        return {}
    return body["error"] if isinstance(body.get("error"), dict) else body  # SF Compute wraps it


def _bucket_width(body: dict[str, Any]) -> str:
    """Return the seconds to wait, where Elice gives them in the body of a 429."""
    places = [place for place in (body, body.get("detail"), body.get("data")) if isinstance(place, dict)]
    return next((str(place["bucket_width"]) for place in places if "bucket_width" in place), "")


def _explanation(body: dict[str, Any]) -> str:
    """Join an error's message, its code and its details. The cause is often only in the details."""
    code, details = str(body.get("code") or ""), body.get("details") or body.get("detail") or body.get("reason") or []
    parts = [body.get("message"), "" if code.isdecimal() else code]
    for detail in details if isinstance(details, list) else [details]:
        if isinstance(detail, dict) and (text := detail.get("message") or detail.get("msg")):
            field_name = detail.get("field") or detail.get("loc")
            parts.append(f"{field_name}: {text}" if field_name else text)
        else:
            parts.append(detail if isinstance(detail, str) else json.dumps(detail, ensure_ascii=False))
    return "; ".join(" ".join(str(part).split()) for part in parts if part)

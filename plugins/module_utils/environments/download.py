"""Download a URL with retries, using only the standard library."""

from __future__ import annotations

import contextlib
import http.client
import netrc
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from ..common.errors import MusterError
from .url_credentials import Logins, basic_auth, node_netrc, origin, without_logins

ATTEMPTS = 3
TIMEOUT = 60


def download(url: str, logins: Logins, certificates: str = "", trusted_hosts: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return the response body and the final URL after redirects."""
    url = without_logins(url)
    parts = urlsplit(url)
    request = urllib.request.Request(url, headers={"Accept": "text/html, */*"})
    if login := logins.get(origin(url)) or _netrc_login(parts.hostname or ""):
        request.add_unredirected_header("Authorization", basic_auth(login))
    context = ssl.create_default_context()
    if certificates:
        context.load_verify_locations(cadata=certificates)
    if {parts.hostname, parts.netloc, origin(url)} & set(trusted_hosts):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for attempt in range(1, ATTEMPTS + 1):
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT, context=context) as response:
                return response.read(), response.url
        except (OSError, http.client.HTTPException) as error:
            reason = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "reason", error)
            if attempt == ATTEMPTS or not _is_transient(reason):
                break
            time.sleep(attempt / 2)
    raise MusterError(f"{url}: {reason}")


def _is_transient(reason: object) -> bool:
    if isinstance(reason, urllib.error.HTTPError):
        return reason.code == 429 or reason.code >= 500
    return isinstance(reason, (ConnectionResetError, http.client.IncompleteRead))


def _netrc_login(host: str) -> str | None:
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(str(node_netrc())).authenticators(host):
            return f"{quote(entry[0], safe='')}:{quote(entry[2] or '', safe='')}"
    return None

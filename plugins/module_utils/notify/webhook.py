"""Word a notification, and post it. No error here repeats the address, which is a secret."""

from __future__ import annotations

import base64
import html
import json
import urllib.request
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from ..common.run_model import Cause, Ending, Restart, RunState, blame, past_tense
from ..common.units import duration
from ..runs.log import readable

TIMEOUT = 10
MAX_TEXT_LENGTH = 500
RETRIED_STATUSES = (408, 425, 429)  # and all from 500 on

Body = dict[str, Any]


class PostFailure(NamedTuple):
    reason: str
    may_pass: bool  # another try may succeed


def restart_body(name: str, run_id: str, restart: Restart) -> Body:
    spare = f", with the spare {restart['replacement']}" if restart["replacement"] else ""
    if number := restart.get("requeue"):
        text = f"{name} was requeued{_reason(restart['cause'])}"
        return _body(text, "restart", name, RunState.PENDING, restart["cause"], f"{run_id}/requeue/{number}")
    text = f"{name} restarts after attempt {restart['attempt']}{spare}{_reason(restart['cause'])}"
    return _body(text, "restart", name, RunState.RUNNING, restart["cause"], f"{run_id}/restart/{restart['attempt']}")


def end_body(name: str, run_id: str, ending: Ending, seconds: float | None) -> Body:
    took = "" if seconds is None else f" after {duration(seconds)}"
    text = f"{name} {past_tense(ending['state'])}{took}{_reason(ending['cause'])}"
    return _body(text, "end", name, ending["state"], ending["cause"], f"{run_id}/end")


def _reason(cause: Cause | None) -> str:
    if cause is None or cause["id"] == "stopped":
        return "."
    return f": {blame(cause)}: {cause['evidence'].strip().rpartition(chr(10))[2]}"


def _body(text: str, event: str, name: str, state: RunState, cause: Cause | None, event_id: str) -> Body:
    # Slack reads <!channel> and <address|label> as markup, and a job's output may hold either.
    text = html.escape(" ".join(readable(text).split())[:MAX_TEXT_LENGTH], quote=False)
    return {"text": text, "event": event, "name": name, "state": state, "cause": cause, "id": event_id}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET that has no body, and report success."""

    def redirect_request(self, *args: object) -> None:
        return None


def post(url: str, body: Body) -> PostFailure | None:
    headers = {"Content-Type": "application/json", "User-Agent": "muster"}
    parts = urlsplit(url)
    login, __, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT).close()
    except HTTPError as error:
        return PostFailure(f"HTTP status {error.code}", error.code >= 500 or error.code in RETRIED_STATUSES)
    except (OSError, HTTPException, ValueError) as error:
        return PostFailure(type(getattr(error, "reason", None) or error).__name__, may_pass=True)
    return None

"""Send files to many nodes along a chain: the controller feeds the first, and each passes them on as they arrive.

The nodes that lack the least come first. A node that cannot reach the one before it is fed by the controller.
"""

import contextlib
import itertools
import os
import random
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import counted, listed
from ...module_utils.common.units import duration, size
from ...module_utils.storage.blobs import Damaged, digest_of
from ...module_utils.transfer.frames import Frame
from ...module_utils.transfer.inboxes import InboxSpec
from ...module_utils.transfer.pieces import Piece, batches, decode_pieces, read_range
from ...module_utils.transfer.receiver import WrongDigest
from ..ansible_ext.action import NodeAction, Unreachable
from .links import AgentLink, CallLink, DiskFull, SessionLink, retry_after_breaks
from .model import Destination, Upload

T = TypeVar("T")

MAX_NEW_LOGINS = 8  # by default sshd, as on a jump host, refuses some beyond 10
MAX_DAMAGES = 3
MAX_BUSY_DELAY = 10

_AFTERWARDS = "No node was started. What has arrived is kept for the next launch."


class Relay:
    """A destination without a command must be the only one, and the action's own host."""

    def __init__(self, action: NodeAction, upload: Upload, destinations: list[Destination], token: str) -> None:
        self._action, self._upload, self._token = action, upload, token
        self._destinations = {each.host: each for each in destinations}
        self._suspects: list[str] = []
        self._links: dict[str, AgentLink] = {}  # of the nodes that receive; the others share a disk with one of them
        self._sessions: list[SessionLink] = []
        self._listeners: dict[str, tuple[str, int]] = {}
        self._unlinked: dict[str, str] = {}  # the nodes that the controller feeds instead of a peer, with the reason
        self._left: dict[str, int] = {}
        self._moved = dict.fromkeys(self._destinations, 0)

    def run(self) -> None:
        __, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # macOS refuses "unlimited"
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        began = time.monotonic()
        try:
            retry_after_breaks(self._action, self._send, lambda: sum(self._moved.values()))
        except Unreachable as error:
            raise MusterError(f"{self._upload.what} could not be sent. {error} {_AFTERWARDS}") from None
        except DiskFull as error:
            raise MusterError(
                f"{error.host}: the disk of {self._destinations[error.host].folder} filled up while "
                f"{self._upload.what} arrived ({error.reason}). {self._upload.room_advice} {_AFTERWARDS}"
            ) from None
        except OSError as error:
            raise MusterError(f"{self._upload.what} could not be sent: {error}. {_AFTERWARDS}") from None
        self._summarize(time.monotonic() - began)

    def _send(self) -> None:
        damages, delay = 0, 0.0
        while True:
            try:
                with self._connected():
                    if self._claim():
                        self._fill()
                        return
            except Damaged as error:
                damages += 1
                self._note_damage(error, is_last=damages == MAX_DAMAGES)
                continue
            if not delay:
                self._action.say(f"Waiting for another transfer of {self._upload.what} to these nodes to end.")
            delay = min(delay + 1, MAX_BUSY_DELAY)
            time.sleep(delay * random.uniform(0.5, 1))  # no lock is held meanwhile, so two launches cannot deadlock
            self._action.end_if_orphaned()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        self._links, self._listeners, self._unlinked = {}, {}, {}
        try:
            waiting = list(self._destinations.values())
            while waiting:
                group, waiting = waiting[:MAX_NEW_LOGINS], waiting[MAX_NEW_LOGINS:]
                started = len(self._sessions)
                for each in group:
                    if each.command:
                        self._sessions.append(SessionLink(self._action, each.host, each.command))
                    self._links[each.host] = self._sessions[-1] if each.command else CallLink(self._action, each.host)
                for session in self._sessions[started:]:
                    session.wait_for_agent()
            yield
        finally:
            self._hang_up()
            while self._sessions:
                self._sessions.pop().close()

    def _hang_up(self) -> None:
        for session in self._sessions:
            session.hang_up()

    def _claim(self) -> bool:
        """Returns False if another launch is using an inbox. Without a session, each call takes the lock itself."""
        if not self._sessions:
            return True
        claims = self._ask_all(op="claim", attempt=os.urandom(8).hex())
        self._links = {host: link for host, link in self._links.items() if claims[host]["claim"] == "owner"}
        return all(answer["claim"] != "busy" for answer in claims.values())

    def _fill(self) -> None:
        for files in (False, True):  # the trees pass from node to node too, since they may list millions of files
            surveys = self._ask_all(op="survey", files=files)
            self._check_room({host: survey["shortage"] for host, survey in surveys.items() if survey["shortage"]})
            self._left = {host: survey["size"] for host, survey in surveys.items()}
            self._move([host for host, survey in surveys.items() if survey["blobs"]], files)
        with self._action.progress(f"Putting {self._upload.what} in place"):
            answers = self._ask_all(op="finish")
        for host, answer in answers.items():
            for note in answer["notes"]:
                self._action.warn(f"{host}: {note}")

    def _check_room(self, shortages: dict[str, tuple[int, int]]) -> None:
        if shortages:
            host, (needed, free) = next(iter(shortages.items()))
            others = f" It does not fit on {listed(list(shortages)[1:])} either." if len(shortages) > 1 else ""
            raise MusterError(
                f"{host}: {self._upload.what} needs {size(needed)} in {self._destinations[host].folder}, "
                f"whose disk has {size(free)} free.{others} {self._upload.room_advice} No node was started."
            )

    def _move(self, lacking: list[str], files: bool) -> None:
        chain, total = sorted(self._links, key=self._left.__getitem__), max(self._left.values())
        previous = {host: before for before, host in itertools.pairwise(chain) if host in lacking}
        self._each(self._listen, [host for host in previous.values() if host not in self._listeners])

        def fill(host: str) -> None:
            if not (host in previous and self._pull(host, previous[host])):
                self._feed(host, files)

        with self._action.progress(f"Sending {self._upload.what}", total, lambda: total - max(self._left.values())):
            self._each(fill, lacking)

    def _listen(self, host: str) -> None:
        if address := self._destinations[host].address:
            answer, __ = self._links[host].ask(op="listen", address=address, token=self._token)
            if answer["port"]:
                self._listeners[host] = (address, answer["port"])

    def _pull(self, host: str, source: str) -> bool:
        """Have a node get what it lacks from the one before it. Returns whether that worked."""
        if source not in self._listeners:
            self._unlinked.setdefault(host, f"{source} has no address to listen on")
        if host in self._unlinked:
            return False
        request, reported = {"op": "pull", "peer": self._listeners[source], "token": self._token}, 0
        for answer, __ in self._links[host].exchange([(request, b"")]):
            received = answer["progress" if "progress" in answer else "received"]
            self._count(host, received - reported)
            reported = received
        if answer["lost"]:
            self._unlinked[host] = f"{source} at {self._listeners[source][0]}: {answer['lost']}"
        return not answer["lost"]

    def _feed(self, host: str, files: bool) -> None:
        link, inbox = self._links[host], self._inbox(host)
        missing = decode_pieces(link.ask(op="missing", inbox=inbox, files=files, survey=not self._sessions)[1])

        def requests() -> Iterator[Frame]:
            for batch in batches(missing, link.batch_bytes):
                yield {"op": "write", "inbox": inbox, "pieces": batch}, b"".join(map(self._read, batch))

        for answer, __ in link.exchange(requests()):
            self._count(host, answer["received"])

    def _read(self, piece: Piece) -> bytes:
        path, __ = self._upload.blobs[piece.digest]
        now = os.stat(path).st_size
        if now < piece.size or (now > piece.size and self._upload.data_key):  # a source folder may hold a growing log
            raise self._changed(path)
        return read_range(path, piece.offset, piece.length)

    def _count(self, host: str, count: int) -> None:
        self._left[host] -= count
        self._moved[host] += count

    def _note_damage(self, error: Damaged, is_last: bool) -> None:
        """Find out whether the file has changed on the controller. If not, a node's copy is bad, and is replaced."""
        if isinstance(error, WrongDigest):
            path, __ = self._upload.blobs[error.digest]
            if digest_of(path) != error.digest:
                raise self._changed(path)
            self._suspects.append(error.digest)
            error = Damaged(f"{path} keeps arriving damaged. Check the nodes' memory and disks.")
        if is_last:
            raise MusterError(f"{self._upload.what} could not be sent. {error} {_AFTERWARDS}")

    def _changed(self, path: str) -> MusterError:
        return MusterError(
            f"{path} changed while it was being sent. Try again once nothing writes to it. {_AFTERWARDS}"
        )

    def _summarize(self, seconds: float) -> None:
        trees = sum(self._upload.blobs[digest][1] for digest in set(self._upload.trees.values()))
        moved = max(self._moved.values())
        if self._unlinked:
            self._action.warn(
                f"The controller sent {self._upload.what} to {listed(self._unlinked)} itself, for lack of a connection "
                f"between nodes ({next(iter(self._unlinked.values()))})."
            )
        if moved > trees:
            nodes = counted(sum(not each.is_holder for each in self._destinations.values()), "node")
            self._action.say(
                f"Sent {size(moved)} of {self._upload.what} to {nodes} in {duration(seconds)}, "
                f"at {size(moved / seconds)}/s."
            )

    def _inbox(self, host: str) -> InboxSpec:
        upload = self._upload
        return {
            "folder": self._destinations[host].folder,
            "data_key": upload.data_key,
            "trees": {name: (digest, upload.blobs[digest][1]) for name, digest in upload.trees.items()},
            "suspects": self._suspects,
        }

    def _ask_all(self, **request: Any) -> dict[str, Any]:
        return self._each(lambda host: self._links[host].ask(**request, inbox=self._inbox(host))[0], self._links)

    def _each(self, work: Callable[[str], T], hosts: Iterable[str]) -> dict[str, T]:
        """Work on all hosts at once. The first failure ends the others' work."""
        hosts = list(hosts)
        if len(hosts) <= 1:  # Ansible's calls must stay in this thread
            return {host: work(host) for host in hosts}
        with ThreadPoolExecutor(len(hosts)) as pool:
            try:
                futures = {host: pool.submit(work, host) for host in hosts}
                for future in as_completed(futures.values()):
                    future.result()
            except BaseException:
                self._hang_up()
                raise
        return {host: future.result() for host, future in futures.items()}

"""Order the node time that a pool lacks, at most once and within the user's price cap."""

import hashlib
import sys
import time
from enum import StrEnum

from ....module_utils.common.errors import MusterError
from ..base import Resource
from ..http import CONFLICT, Api, ApiError, segment
from ..request import ProvisionRequest
from ..waiting import Waiter
from . import api as sf
from . import schemas
from .quotes import Purchase, Quote, dollars, get_quote, within_cap
from .schedules import Span, describe, format_time, from_now, missing_spans, this_minute

HOUR = 3600
PLAN_LIFETIME = 600  # after this, the time that a plan buys falls too far short of provision_duration
RETRY_WINDOW = HOUR  # a second run within it counts as a retry, not an extension
# A pool's schedule starts at the server's current time, and may show a filled order late.
CLOCK_SLACK = 180
SETTLING_TIME = 60  # after an order has filled, before the pool is believed to lack anything
CHANGED = (
    "Someone else has ordered for this pool since the plan was made, so this order was not placed. Run this again to "
    "see what the pool still lacks."
)


class OrderState(StrEnum):
    """The order states that Muster acts on. Any other state counts as pending."""

    STANDING = "standing"
    PARTIALLY_FILLED = "partially_filled"
    FILLED = "filled"
    CANCELLED = "cancelled"
    REJECTED = "rejected"


CLOSED = (OrderState.FILLED, OrderState.CANCELLED, OrderState.REJECTED)
NOT_FILLED: dict[str, str] = {
    OrderState.CANCELLED: (
        "no seller met its limit. It bought nothing, and the next run offers up to provision_max_price"
    ),
    OrderState.REJECTED: "the account's balance may not cover it. It bought nothing. Check the balance",
}


class Market:
    """Buys one SKU for one pool. The pool may not exist yet."""

    def __init__(self, api: Api, waiter: Waiter, sku: Resource, pool: Resource | None) -> None:
        self._api, self._waiter, self._sku = api, waiter, sku
        self._pool = pool
        self._orders: list[Resource] = []
        self._placed: set[str] = set()  # by this run. The list of orders may show them late.
        self._held: list[Span] = []
        self._last_pending_at = time.time()
        if pool:
            waiter.until("an earlier order", lambda: self._pending_order(pool))

    def paid_until(self, nodes: int, purchase: Purchase | None) -> int:
        held = self._held + (purchase.spans if purchase else [])
        return missing_spans(held, nodes, this_minute() + CLOCK_SLACK, sys.maxsize)[0]["start_at"]

    def purchase(self, nodes: int, request: ProvisionRequest) -> Purchase | None:
        """Get quotes for the missing node time, or return None if the pool has enough."""
        if (pool := self._pool) and not self._has_enough(nodes, request.duration):
            if buyers := sf.automatic_buyers(pool):
                raise MusterError(
                    f"The pool {pool['name']} lacks node time, but {buyers} buys for it, and an order beside "
                    "those could "
                    "pay for the same hours twice. Nothing was bought. Wait for it, delete it, or set another `pool`."
                )
            if self._settling():
                self._waiter.until("an earlier order", lambda: self._settling() or self._pending_order(pool))
        if self._has_enough(nodes, request.duration):
            return None
        now = this_minute()
        spans = missing_spans(self._held, nodes, now, self._end_on_grid(now, request.duration))
        quotes = [get_quote(self._api, self._sku, span) for span in spans if span["end_at"] > now + CLOCK_SLACK]
        newest = max(self._orders, key=_placed_at, default=None)
        missed = bool(newest and newest["state"] == OrderState.CANCELLED and now - _placed_at(newest) < RETRY_WINDOW)
        return within_cap(quotes, self._sku, request.max_price, up_to_cap=missed)

    def check(self, purchase: Purchase) -> None:
        """Raise if the plan's orders could no longer all be filled. The confirmation may have taken long."""
        if time.time() - purchase.planned_at > PLAN_LIFETIME:
            raise MusterError(
                f"The plan is more than {PLAN_LIFETIME // 60} minutes old. Nothing was bought. Run this again."
            )
        for planned in purchase.quotes:
            current = get_quote(self._api, self._sku, _remaining(planned.span))
            if current.rate > planned.limit:
                raise MusterError(
                    f"The price has risen to {dollars(current.price)} per node-hour, and the plan allowed "
                    f"{dollars(planned.max_price)}. Nothing was bought. Run this again for a new plan."
                )

    def buy(self, pool: Resource, quote: Quote) -> None:
        """Place one order, unless the pool has changed since the plan, and wait until it is filled."""
        span, known = _remaining(quote.span), self._order_ids()
        held_before = self._held_during(span)
        self._read(pool)
        if self._order_ids() - known or self._held_during(span) > held_before:
            raise MusterError(CHANGED)
        body = {
            "pool": pool["id"],
            "side": "buy",
            "sku": self._sku["id"],
            "allow_standing": False,
            "allow_partial": False,
            "limit_price_dollars_per_node_hour": f"{quote.limit:.6f}",
            "allocation_schedule_delta": [span],
        }
        # The key says nothing of what is bought. So of all runs that saw the same orders, only one places the next.
        seen = " ".join([pool["id"], self._sku["id"], *sorted(known)])
        key = {"Idempotency-Key": hashlib.sha256(seen.encode()).hexdigest()[:32]}
        try:
            order = self._api.request(
                "POST", "/v2/orders", body=body, schema=schemas.ORDER_STATE, headers=key, idempotent=True
            )
        except ApiError as error:
            if error.status == CONFLICT:
                raise MusterError(CHANGED) from None
            raise
        self._placed.add(order["id"])

        def still_open() -> str | None:
            if order["state"] not in CLOSED:
                order.update(self._api.request("GET", f"/v2/orders/{segment(order['id'])}", schema=schemas.ORDER_STATE))
            return None if order["state"] in CLOSED else _describe_open_order(order)

        self._waiter.until("the order", still_open)
        if order["state"] != OrderState.FILLED:
            raise MusterError(
                f"The order {order['id']} for {describe(span)} was accepted, then {order['state']}: "
                f"{NOT_FILLED[order['state']]}."
            )

    def _read(self, pool: Resource) -> None:
        """Read the SKU's orders and then the pool. In that order, no fill is missed."""
        orders = sf.paged(self._api, "/v2/orders", schemas.ORDER, pool=pool["id"], side="buy")
        self._orders = [order for order in orders if sf.refers_to(order.get("sku"), self._sku)]
        pool = self._api.request("GET", f"/v2/pools/{segment(pool['id'])}", schema=schemas.POOL)
        self._held = from_now(pool["allocation_schedule"]["by_sku"].get(self._sku["id"]))

    def _order_ids(self) -> set[str]:
        return {order["id"] for order in self._orders} | self._placed

    def _held_during(self, span: Span) -> int:
        """Return the most nodes that the pool has in a span, apart from the minutes in which the clocks may differ."""
        start = max(span["start_at"], this_minute() + CLOCK_SLACK)
        overlapping = [held for held in self._held if held["start_at"] < span["end_at"] and held["end_at"] > start]
        return max((held["node_count"] for held in overlapping), default=0)

    def _filled(self) -> list[Resource]:
        return [order for order in self._orders if order["state"] == OrderState.FILLED]

    def _has_enough(self, nodes: int, duration: int) -> bool:
        # Count the duration from a recent order. Counted from now, every rerun would place another order.
        now = this_minute()
        recent = [
            placed for placed in map(_placed_at, self._filled()) if now - placed < min(RETRY_WINDOW, duration / 2)
        ]
        enough = (min(max(recent) - PLAN_LIFETIME - 60, now) if recent else now) + duration
        return not missing_spans(self._held, nodes, now + CLOCK_SLACK, max(enough, now + CLOCK_SLACK + 60))

    def _settling(self) -> str | None:
        return next((f"{order['id']} has just filled" for order in self._orders if has_just_filled(order)), None)

    def _pending_order(self, pool: Resource) -> str | None:
        """Describe an order that is still pending, if any."""
        self._read(pool)
        for order in self._orders:
            spans = from_now(order["allocation_schedule_delta"])
            if not spans:
                continue
            if order["state"] not in CLOSED:
                self._last_pending_at = time.time()
                return _describe_open_order(order)
            end = spans[-1]["end_at"]
            # If the pool still does not show the order after a while, its time was sold or moved.
            recent = (
                time.time() - _placed_at(order) < RETRY_WINDOW and time.time() - self._last_pending_at < CLOCK_SLACK
            )
            fresh = order["state"] == OrderState.FILLED and recent
            if fresh and missing_spans(self._held, spans[-1]["node_count"], end - 1, end):
                return f"{order['id']} is filled, and the pool does not show it yet"
        return None

    def _end_on_grid(self, now: int, duration: int) -> int:
        end = now + duration
        constants = self._api.request("GET", "/preview/v2/platform_constants", schema=schemas.CONSTANTS)
        if not (grid := constants["allocation_schedule_grid"]["time_grid"]):
            raise MusterError("SF Compute's `time_grid` is empty, so it has no time for sale. Try again later.")
        if max(grid) < end:
            raise MusterError(f"SF Compute sells time up to {format_time(max(grid))}. Lower provision_duration.")
        rounded = min(point for point in grid if point >= end)
        if rounded - end > max(HOUR, duration / 4):
            choices = [
                point - now - PLAN_LIFETIME
                for point in (max((point for point in grid if point < end), default=0), rounded)
            ]
            raise MusterError(
                f"provision_duration ends at {format_time(end)}, but the next end that SF Compute sells is "
                f"{format_time(rounded)}, {(rounded - end) / HOUR:.0f} hours later. Nothing was bought. Set "
                f"provision_duration to {' or '.join(str(choice) for choice in choices if choice >= PLAN_LIFETIME)}."
            )
        return rounded


def has_just_filled(order: Resource) -> bool:
    """Return whether an order is paid, and so new that the pool's node counts may not include it yet."""
    age = time.time() - (order.get("filled_at") or _placed_at(order))
    return bool(order["state"] == OrderState.FILLED and abs(age) < SETTLING_TIME)


def _remaining(span: Span) -> Span:
    if not (spans := from_now([span])):
        raise MusterError("The time that the plan would buy has passed. Run this again.")
    return spans[0]


def _placed_at(order: Resource) -> int:
    return order.get("created_at") or min((span["start_at"] for span in order["allocation_schedule_delta"]), default=0)


def _describe_open_order(order: Resource) -> str:
    if order["state"] in (OrderState.STANDING, OrderState.PARTIALLY_FILLED):
        raise MusterError(
            f"The pool's order {order['id']} is {order['state']} and may still fill, so Muster places no other. "
            "Wait for it, or cancel it."
        )
    return f"{order['id']} is {order['state']}"

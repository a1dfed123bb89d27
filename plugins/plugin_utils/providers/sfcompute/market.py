"""Quote and order the node time that a pool lacks, at most once and within the user's price cap."""

import hashlib
import sys
import time
from dataclasses import dataclass
from decimal import ROUND_UP, Decimal
from enum import StrEnum

from ....module_utils.common.errors import MusterError
from ...text.names import counted, listed
from ..base import Resource
from ..http import Api, segment
from ..request import ProvisionRequest
from ..waiting import Waiter
from . import api as sf
from . import schemas
from .schedules import Span, format_time, from_now, missing_spans, node_hours, this_minute

PREVIEW = "/preview/v2/order_preview"
QUOTE_LIFETIME = 600
RETRY_WINDOW = 3600  # seconds in which a second run counts as a retry, not an extension
# A pool's schedule starts at the server's current time, and may show a filled order late.
CLOCK_SLACK = 180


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
        "no seller met the quoted price any more. Nothing was bought, and the next run gets a new quote"
    ),
    OrderState.REJECTED: "the account's balance may not cover it. Nothing was bought. Check the balance",
}


@dataclass(frozen=True)
class Purchase:
    spans: list[Span]
    limit: Decimal  # per node-hour, without fees
    price: Decimal  # per node-hour, with fees
    quoted_at: float

    def __str__(self) -> str:
        return listed(f"{counted(span['node_count'], 'node')} {_period(span)}" for span in self.spans)

    @property
    def cost(self) -> str:
        hours = node_hours(self.spans)
        return (
            f"Total: at most {dollars(self.price * hours)}, for {hours:.2f} node-hours at {dollars(self.price)} each, "
            "fees included."
        )


class Market:
    """Buys one SKU for one pool. The pool may not exist yet."""

    def __init__(self, api: Api, waiter: Waiter, sku: Resource, pool: Resource | None) -> None:
        self._api, self._waiter, self._sku = api, waiter, sku
        self._orders: list[Resource] = []
        self._held: list[Span] = []
        self._last_pending_at = time.time()
        if pool:
            waiter.until("an earlier order", lambda: self._pending_order(pool))

    def paid_until(self, nodes: int, purchase: Purchase | None) -> int:
        held = self._held + (purchase.spans if purchase else [])
        return missing_spans(held, nodes, this_minute() + CLOCK_SLACK, sys.maxsize)[0]["start_at"]

    def purchase(self, nodes: int, request: ProvisionRequest) -> Purchase | None:
        """Get a quote for the missing node time, or return None if the pool has enough."""
        quoted_at, now = time.time(), this_minute()
        # Count the duration from a recent order. Counted from now, every rerun would place another order.
        recent = [
            placed
            for order in self._orders
            if order["state"] == OrderState.FILLED
            and now - (placed := _placed_at(order)) < min(RETRY_WINDOW, request.duration / 2)
        ]
        enough = min(max(recent) - QUOTE_LIFETIME - 60, now) + request.duration if recent else now + request.duration
        if not missing_spans(self._held, nodes, now + CLOCK_SLACK, max(enough, now + CLOCK_SLACK + 60)):
            return None
        spans = missing_spans(self._held, nodes, now, self._round_up_to_grid(now + request.duration))
        spans = [span for span in spans if span["end_at"] > now + CLOCK_SLACK]
        quotes = [self._quote(span) for span in spans]
        limit = max(Decimal(str(quote["post_order_body"]["limit_price_dollars_per_node_hour"])) for quote in quotes)
        purchase = Purchase(spans, limit, max(_with_fees(limit, quote["fee"]) for quote in quotes), quoted_at)
        if request.max_price is None:
            raise MusterError(
                f"{purchase.cost} Nothing was bought. To buy, set provision_max_price to the most that you will pay "
                "per node-hour."
            )
        if purchase.price > request.max_price:
            raise MusterError(
                f"{sf.label(self._sku)} costs {dollars(purchase.price)} per node-hour with fees, and "
                f"provision_max_price is ${request.max_price:f}. Nothing was bought. Raise the cap, or try later."
            )
        return purchase

    def buy(self, pool: Resource, purchase: Purchase) -> None:
        if time.time() - purchase.quoted_at > QUOTE_LIFETIME:
            raise MusterError(f"The quote is more than {QUOTE_LIFETIME // 60} minutes old. Nothing was bought.")
        spans = from_now(purchase.spans)
        body = {
            "pool": pool["id"],
            "side": "buy",
            "sku": self._sku["id"],
            "allow_standing": False,
            "allow_partial": False,
            "limit_price_dollars_per_node_hour": f"{purchase.limit:.6f}",
            "allocation_schedule_delta": spans,
        }
        # Two runs that saw the same orders send the same idempotency key, so only one order is placed.
        seen = [pool["id"], self._sku["id"], str(spans[-1]["end_at"]), *sorted(order["id"] for order in self._orders)]
        key = {"Idempotency-Key": hashlib.sha256(" ".join(seen).encode()).hexdigest()[:32]}
        order = self._api.request(
            "POST", "/v2/orders", body=body, schema=schemas.ORDER_STATE, headers=key, idempotent=True
        )

        def still_open() -> str | None:
            if order["state"] not in CLOSED:
                order.update(self._api.request("GET", f"/v2/orders/{segment(order['id'])}", schema=schemas.ORDER_STATE))
            return None if order["state"] in CLOSED else _describe_open_order(order)

        self._waiter.until("the order", still_open)
        if order["state"] != OrderState.FILLED:
            raise MusterError(
                f"The order {order['id']} was accepted, then {order['state']}: {NOT_FILLED[order['state']]}."
            )

    def _pending_order(self, pool: Resource) -> str | None:
        """Describe an order that is still pending, if any. Orders are read before the pool, so no fill is missed."""
        self._orders = list(sf.paged(self._api, "/v2/orders", schemas.ORDER, pool=pool["id"], side="buy"))
        pool = self._api.request("GET", f"/v2/pools/{segment(pool['id'])}", schema=schemas.POOL)
        self._held = from_now(pool["allocation_schedule"]["by_sku"].get(self._sku["id"]))
        for order in self._orders:
            spans = from_now(order["allocation_schedule_delta"])
            if not spans or not sf.refers_to(order.get("sku"), self._sku):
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

    def _round_up_to_grid(self, end: int) -> int:
        constants = self._api.request("GET", "/preview/v2/platform_constants", schema=schemas.CONSTANTS)
        if not (grid := constants["allocation_schedule_grid"]["time_grid"]):
            raise MusterError("SF Compute's `time_grid` is empty, so it has no time for sale. Try again later.")
        if max(grid) < end:
            raise MusterError(f"SF Compute sells time up to {format_time(max(grid))}. Lower provision_duration.")
        return min(point for point in grid if point >= end)

    def _quote(self, span: Span) -> Resource:
        body = {
            "side": "buy",
            "requirements": {"instance_sku": [self._sku["id"]]},
            "start_at": span["start_at"],
            "duration_seconds": span["end_at"] - span["start_at"],
            "node_count": span["node_count"],
        }
        quote = self._api.request("POST", PREVIEW, body=body, schema=schemas.PREVIEW, idempotent=True)
        if quote["type"] != "quoted":
            raise MusterError(
                f"SF Compute has no capacity for {counted(span['node_count'], 'node')} of {sf.label(self._sku)} "
                f"{_period(span)} ({quote.get('reason') or quote['type']}). "
                "Nothing was bought. `sf availability --rdma-type infiniband` shows what there is."
            )
        return self._api.validated(quote, schemas.QUOTE, f"POST {PREVIEW}")


def dollars(amount: Decimal) -> str:
    return f"${amount.quantize(Decimal('0.01'), ROUND_UP):,}"


def _period(span: Span) -> str:
    return f"from {format_time(span['start_at'])} until {format_time(span['end_at'])}"


def _with_fees(price: Decimal, fee: Resource) -> Decimal:
    return price * (1 + Decimal(str(fee["percentage_bps"])) / 10000) + Decimal(str(fee["flat_dollars_per_node_hour"]))


def _placed_at(order: Resource) -> int:
    return order.get("created_at") or min((span["start_at"] for span in order["allocation_schedule_delta"]), default=0)


def _describe_open_order(order: Resource) -> str:
    if order["state"] in (OrderState.STANDING, OrderState.PARTIALLY_FILLED):
        raise MusterError(
            f"The pool's order {order['id']} is {order['state']} and may still fill, so Muster places no other. "
            "Wait for it, or cancel it."
        )
    return f"{order['id']} is {order['state']}"

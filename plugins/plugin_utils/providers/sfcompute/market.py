"""Buying what a pool lacks, once and under the user's cap."""

import hashlib
import sys
import time
from dataclasses import dataclass
from decimal import ROUND_UP, Decimal

from ....module_utils.common.errors import MusterError
from ...text.names import counted, listed
from ..base import Resource
from ..http import Api, segment
from ..request import ProvisionRequest
from ..waiting import Waiter
from . import api as sf
from .schedules import Span, from_now, lacking, moment, node_hours, this_minute

QUOTE_LIFETIME = 600
SAME_PURCHASE = 3600  # for so long, a second run is taken for a repeat of the first and not for an extension
# A pool's schedule starts at the server's present, and may show a filled order a little late.
CLOCK_SLACK = 180

CLOSED = ("filled", "cancelled", "rejected")
NOT_FILLED = {
    "cancelled": "no seller met the quoted price any more. Nothing was bought, and the next run gets a new quote",
    "rejected": "the account's balance may not cover it. Nothing was bought. Check the balance",
}


@dataclass(frozen=True)
class Purchase:
    spans: list[Span]
    limit: Decimal  # per node-hour, without fees
    price: Decimal  # with them
    quoted_at: float

    def __str__(self) -> str:
        return listed(
            f"{counted(own['node_count'], 'node')} from {moment(own['start_at'])} until {moment(own['end_at'])}"
            for own in self.spans
        )

    @property
    def cost(self) -> str:
        hours = node_hours(self.spans)
        return (
            f"Total: at most {dollars(self.price * hours)}, for {hours:.2f} node-hours at {dollars(self.price)} each, "
            "fees included."
        )


class Market:
    """One SKU in one pool, which may not exist yet."""

    def __init__(self, api: Api, waiter: Waiter, sku: Resource, pool: Resource | None) -> None:
        self._api, self._waiter, self._sku = api, waiter, sku
        self._orders: list[Resource] = []
        self._held: list[Span] = []
        self._quiet_since = time.time()
        if pool:
            waiter.until("an earlier order", lambda: self._unsettled(pool))

    def paid_until(self, nodes: int, purchase: Purchase | None) -> int:
        held = self._held + (purchase.spans if purchase else [])
        return lacking(held, nodes, this_minute() + CLOCK_SLACK, sys.maxsize)[0]["start_at"]

    def purchase(self, nodes: int, wish: ProvisionRequest) -> Purchase | None:
        """None if the pool has enough."""
        quoted_at, now = time.time(), this_minute()
        # Counted from now, the duration would reach a little further on each run, and each would place an order.
        recent = [
            placed
            for order in self._orders
            if order["state"] == "filled" and now - (placed := _placed(order)) < min(SAME_PURCHASE, wish.duration / 2)
        ]
        enough = min(max(recent) - QUOTE_LIFETIME - 60, now) + wish.duration if recent else now + wish.duration
        if not lacking(self._held, nodes, now + CLOCK_SLACK, max(enough, now + CLOCK_SLACK + 60)):
            return None
        spans = lacking(self._held, nodes, now, self._on_the_grid(now + wish.duration))
        spans = [own for own in spans if own["end_at"] > now + CLOCK_SLACK]
        quotes = [self._quote(own) for own in spans]
        limit = max(Decimal(own["post_order_body"]["limit_price_dollars_per_node_hour"]) for own in quotes)
        purchase = Purchase(spans, limit, max(_with_fees(limit, own["fee"]) for own in quotes), quoted_at)
        if wish.max_price is None:
            raise MusterError(
                f"{purchase.cost} Nothing was bought. To buy, set provision_max_price to the most that you will pay "
                "per node-hour."
            )
        if purchase.price > wish.max_price:
            raise MusterError(
                f"{sf.label(self._sku)} costs {dollars(purchase.price)} per node-hour with fees, and "
                f"provision_max_price is ${wish.max_price:f}. Nothing was bought. Raise the cap, or try later."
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
        # Two runs that saw the same orders have the same key, so only one of them can buy.
        seen = [pool["id"], self._sku["id"], str(spans[-1]["end_at"]), *sorted(own["id"] for own in self._orders)]
        key = {"Idempotency-Key": hashlib.sha256(" ".join(seen).encode()).hexdigest()[:32]}
        order = self._api.request("POST", "/v2/orders", body=body, headers=key, idempotent=True)

        def still_open() -> str | None:
            if order["state"] not in CLOSED:
                order.update(self._api.request("GET", f"/v2/orders/{segment(order['id'])}"))
            return None if order["state"] in CLOSED else _open(order)

        self._waiter.until("the order", still_open)
        if order["state"] != "filled":
            raise MusterError(
                f"The order {order['id']} was accepted, then {order['state']}: {NOT_FILLED[order['state']]}."
            )

    def _unsettled(self, pool: Resource) -> str | None:
        """The orders are read before the pool, so that one which fills in between is counted."""
        self._orders = list(sf.paged(self._api, "/v2/orders", pool=pool["id"], side="buy"))
        schedule = self._api.request("GET", f"/v2/pools/{segment(pool['id'])}")["allocation_schedule"]
        self._held = from_now(schedule["by_sku"].get(self._sku["id"]))
        for order in self._orders:
            spans = from_now(order["allocation_schedule_delta"])
            if not spans or not sf.refers_to(order.get("sku"), self._sku):
                continue
            if order["state"] not in CLOSED:
                self._quiet_since = time.time()
                return _open(order)
            end = spans[-1]["end_at"]
            # If the pool still lacks it after a while, the time has been sold or moved.
            recent = time.time() - _placed(order) < SAME_PURCHASE and time.time() - self._quiet_since < CLOCK_SLACK
            fresh = order["state"] == "filled" and recent
            if fresh and lacking(self._held, spans[-1]["node_count"], end - 1, end):
                return f"{order['id']} is filled, and the pool does not show it yet"
        return None

    def _on_the_grid(self, end: int) -> int:
        grid = self._api.request("GET", "/preview/v2/platform_constants")["allocation_schedule_grid"]["time_grid"]
        if max(grid) < end:
            raise MusterError(f"SF Compute sells time up to {moment(max(grid))}. Lower provision_duration.")
        return min(point for point in grid if point >= end)

    def _quote(self, span: Span) -> Resource:
        body = {
            "side": "buy",
            "requirements": {"instance_sku": [self._sku["id"]]},
            "start_at": span["start_at"],
            "duration_seconds": span["end_at"] - span["start_at"],
            "node_count": span["node_count"],
        }
        quote = self._api.request("POST", "/preview/v2/order_preview", body=body, idempotent=True)
        if quote["type"] != "quoted":
            raise MusterError(
                f"SF Compute has no capacity for {counted(span['node_count'], 'node')} of {sf.label(self._sku)} from "
                f"{moment(span['start_at'])} until {moment(span['end_at'])} ({quote.get('reason') or quote['type']}). "
                "Nothing was bought. `sf availability --rdma-type infiniband` shows what there is."
            )
        return quote


def dollars(amount: Decimal) -> str:
    return f"${amount.quantize(Decimal('0.01'), ROUND_UP):,}"


def _with_fees(price: Decimal, fee: Resource) -> Decimal:
    return price * (1 + Decimal(str(fee["percentage_bps"])) / 10000) + Decimal(str(fee["flat_dollars_per_node_hour"]))


def _placed(order: Resource) -> int:
    return order.get("created_at") or order["allocation_schedule_delta"][0]["start_at"]


def _open(order: Resource) -> str:
    if order["state"] in ("standing", "partially_filled"):
        raise MusterError(
            f"The pool's order {order['id']} is {order['state']} and may still fill, so Muster places no other. "
            "Wait for it, or cancel it."
        )
    return f"{order['id']} is {order['state']}"

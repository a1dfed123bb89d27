"""Get SF Compute's quotes, and choose each order's limit within the user's price cap."""

import time
from dataclasses import dataclass, replace
from decimal import ROUND_UP, Decimal

from ....module_utils.common.errors import MusterError
from ..base import Resource
from ..http import Api
from . import api as sf
from . import schemas
from .schedules import Span, describe, format_time, node_hours

PREVIEW = "/preview/v2/order_preview"
TICK = Decimal("0.00006")  # the market rounds a limit to the nearest multiple
MAX_LIMIT = Decimal(500)
# A quote blends the prices of several sellers, and as a limit it may not fill.
HEADROOM = Decimal("1.05")


@dataclass(frozen=True)
class Quote:
    """One order to be. An order holds a single span. Amounts are dollars per node-hour."""

    span: Span
    rate: Decimal  # as quoted, without fees
    limit: Decimal  # the most that the order offers, without fees
    fee_factor: Decimal
    flat_fee: Decimal
    notices: list[str]

    @property
    def price(self) -> Decimal:
        return self.rate * self.fee_factor + self.flat_fee

    @property
    def max_price(self) -> Decimal:
        return self.limit * self.fee_factor + self.flat_fee


@dataclass(frozen=True)
class Purchase:
    quotes: list[Quote]  # earliest first
    planned_at: float

    @property
    def spans(self) -> list[Span]:
        return [quote.span for quote in self.quotes]

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(notice for quote in self.quotes for notice in quote.notices))

    @property
    def notes(self) -> list[str]:
        hours = node_hours(self.spans)
        quoted = sum((quote.price * node_hours([quote.span]) for quote in self.quotes), Decimal())
        most = sum((quote.max_price * node_hours([quote.span]) for quote in self.quotes), Decimal())
        notes = [
            f"Total: at most {dollars(most)}, for {hours:.2f} node-hours, fees included. The quote is "
            f"{dollars(quoted)}, or {dollars(round(quoted / hours, 6))} for each."
        ]
        if len(self.quotes) > 1:
            notes.append(
                f"That takes {len(self.quotes)} orders. One may fill without the next, and is then still paid."
            )
        return notes


def get_quote(api: Api, sku: Resource, span: Span) -> Quote:
    body = {
        "side": "buy",
        "requirements": {"instance_sku": [sku["id"]]},
        "start_at": span["start_at"],
        "duration_seconds": span["end_at"] - span["start_at"],
        "node_count": span["node_count"],
    }
    answer = api.request("POST", PREVIEW, body=body, schema=schemas.PREVIEW, idempotent=True)
    if answer["type"] != "quoted":
        raise MusterError(
            f"SF Compute has no capacity of {sf.label(sku)} for {describe(span)} "
            f"({answer.get('reason') or answer['type']}). "
            "Nothing was bought. `sf availability --rdma-type infiniband` shows what there is."
        )
    api.validated(answer, schemas.QUOTE, f"POST {PREVIEW}")
    rate = Decimal(str(answer["post_order_body"]["limit_price_dollars_per_node_hour"]))
    return Quote(
        span=span,
        rate=rate,
        limit=rate,
        fee_factor=1 + Decimal(str(answer["fee"]["percentage_bps"])) / 10000,
        flat_fee=Decimal(str(answer["fee"]["flat_dollars_per_node_hour"])),
        notices=[_describe_notice(notice) for notice in answer.get("notices") or ()],
    )


def within_cap(quotes: list[Quote], sku: Resource, cap: Decimal | None, up_to_cap: bool) -> Purchase:
    """Give each order some headroom above its quote, or with `up_to_cap` all that the cap allows."""
    if cap is None:
        raise MusterError(
            f"{Purchase(quotes, time.time()).notes[0]} Nothing was bought. To buy, set provision_max_price "
            "to the most that you will pay per node-hour."
        )
    if (price := max(quote.price for quote in quotes)) > cap:
        raise MusterError(
            f"{sf.label(sku)} costs {dollars(price)} per node-hour with fees, and provision_max_price is ${cap:f}. "
            "Nothing was bought. Raise the cap, or try later."
        )

    def limit(quote: Quote) -> Decimal:
        allowed = min((cap - quote.flat_fee) / quote.fee_factor, MAX_LIMIT)
        return max(quote.rate, (allowed if up_to_cap else min(allowed, quote.rate * HEADROOM)) // TICK * TICK)

    return Purchase([replace(quote, limit=limit(quote)) for quote in quotes], time.time())


def dollars(amount: Decimal) -> str:
    return f"${amount.quantize(Decimal('0.01'), ROUND_UP):,}"


def _describe_notice(notice: Resource) -> str:
    """Describe a notice of a quote, or raise if it says that the order would be refused."""
    if notice["type"] == "limit_exceeded":
        raise MusterError(
            f"The order would bring the account's {notice.get('name')} to {notice.get('projected_usage')}, and "
            "its limit "
            f"is {notice.get('value')}. Nothing was bought. Ask for less, or ask SF Compute to raise the limit."
        )
    start, end = notice.get("start_at"), notice.get("end_at")
    period = f" from {format_time(start)} until {format_time(end)}" if start and end else ""
    texts = [str(notice[key]).rstrip(".") for key in ("title", "description", "action_message") if notice.get(key)]
    return ". ".join([f"SF Compute announces a {notice['type'].replace('_', ' ')}{period}", *texts]) + "."

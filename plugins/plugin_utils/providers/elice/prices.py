"""Read Elice's price list. Prices are won per hour: for a VM, for a GiB of disk, or for a public address."""

from collections.abc import Iterable
from decimal import Decimal

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..http import if_readable
from .api import PRICES, Zone


class PriceList:
    def __init__(self, zone: Zone) -> None:
        self._prices: dict[str | None, Resource] = {}
        with if_readable():
            self._prices = {price["id"]: price for price in zone.items(PRICES)}

    def on_demand(self, what: str, **fields: str) -> str:
        """Return the id of the price that a new resource gets."""
        wanted = {"pricing_type": "ondemand", **fields}
        ids = [
            price["id"]
            for price in self._prices.values()
            if price.get("activated") is not False and wanted.items() <= price.items()
        ]
        if len(ids) != 1:
            found = f"several on-demand prices ({listed(ids)})" if ids else "no on-demand price"
            raise MusterError(
                f"Elice lists {found} for {what}, so Muster creates nothing. Create the VMs in the portal, and "
                "attach them to the cluster."
            )
        return str(ids[0])

    def per_hour(self, resources: Iterable[Resource]) -> str:
        """Describe what the resources cost together. Each has a `pricing_id`, and a disk its `size_gib`."""
        total = Decimal()
        for resource in resources:
            price = self._prices.get(resource.get("pricing_id"), {}).get("price_per_hour")
            if price is None:
                return "at a price that Elice does not list"
            total += Decimal(str(price)) * (resource.get("size_gib") or 1)
        return f"at {total:,.0f} won per hour"

"""The providers, by the name that `source` takes."""

from .base import Provider
from .earlier import EarlierSources
from .hosts import Hosts
from .sfcompute import SfCompute

PROVIDERS: dict[str, type[Provider]] = {
    "hosts": Hosts,
    "inventory": EarlierSources,
    "sfcompute": SfCompute,
}

"""Map each value of `source` to its provider class."""

from .base import Provider
from .crusoe.source import Crusoe
from .dstack import Dstack
from .elice.source import Elice
from .existing_inventory import ExistingInventory
from .hosts import Hosts
from .sfcompute.source import SfCompute
from .slurm import SlurmProvider

PROVIDERS: dict[str, type[Provider]] = {
    "hosts": Hosts,
    "inventory": ExistingInventory,
    "sfcompute": SfCompute,
    "crusoe": Crusoe,
    "elice": Elice,
    "dstack": Dstack,
    "slurm": SlurmProvider,
}

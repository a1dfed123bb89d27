"""The providers, by the name that `source` takes."""

from .base import Provider
from .crusoe.source import Crusoe
from .dstack import Dstack
from .elice.source import Elice
from .existing_inventory import EarlierSources
from .hosts import Hosts
from .sfcompute.source import SfCompute
from .slurm import SlurmProvider

PROVIDERS: dict[str, type[Provider]] = {
    "hosts": Hosts,
    "inventory": EarlierSources,
    "sfcompute": SfCompute,
    "crusoe": Crusoe,
    "elice": Elice,
    "dstack": Dstack,
    "slurm": SlurmProvider,
}

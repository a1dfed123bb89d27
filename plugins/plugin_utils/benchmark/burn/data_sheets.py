"""Look up what a GPU model should reach in the burn-in. docs/burn-in.md has the sources."""

import re
from typing import NamedTuple


class DataSheet(NamedTuple):
    pattern: str  # of the GPU's name
    units: int  # its SMs or compute units. A partition of a GPU has the same name, and fewer.
    tflops: float  # dense BF16
    memory_rate: float  # this and the copy rates are in GB/s
    host_copy_rate: float | None = None  # what healthy nodes reach; None where no source gives it
    peer_copy_rate: float | None = None

    @property
    def expected_tflops(self) -> float:
        """What a healthy GPU sustains at its power cap, with random inputs and torch's default kernel."""
        return self.tflops * (0.4 if self.is_amd else 0.6)

    @property
    def expected_memory_rate(self) -> float:
        return self.memory_rate * (0.5 if self.is_amd else 0.65)

    @property
    def is_amd(self) -> bool:
        return self.pattern.startswith("MI")


TABLE = (
    DataSheet(r"A100-SXM4-80GB", 108, 312, 2039, 21, 235),
    DataSheet(r"A100-SXM4-40GB", 108, 312, 1555, 21, 235),
    DataSheet(r"A100 80GB PCIe", 108, 312, 1935),
    DataSheet(r"A100-PCIE-40GB", 108, 312, 1555),
    DataSheet(r"H100.*(SXM|HBM3)", 132, 989, 3350, 48, 335),
    DataSheet(r"\bH200$", 132, 989, 4800, 48, 335),
    DataSheet(r"\bGH200\b", 132, 989, 4000),
    DataSheet(r"\bB[23]00\b", 148, 2250, 8000),
    DataSheet(r"\bGB200\b", 148, 2500, 8000),
    DataSheet(r"MI300X", 304, 1300, 5300, 48, 44),
    DataSheet(r"MI325X", 304, 1300, 6000),
    DataSheet(r"MI355X", 256, 2300, 8000),
)


def data_sheet(name: str, units: int) -> DataSheet | None:
    return next((row for row in TABLE if re.search(row.pattern, name) and units >= row.units), None)

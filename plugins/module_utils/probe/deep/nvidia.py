"""Query nvidia-smi and the kernel for GPU health: ECC, remapped rows, throttling, NVLink and driver versions."""

from __future__ import annotations

import re

from .. import kernel, pci
from ..facts import Gpu, Gpus
from ..nvidia import FORMAT, has_peer_memory, is_open_module, module_banner
from .facts import GpuDetail, Vitals
from .software import library_version, one_line, start

# An unknown field fails the whole query, so newer fields are queried separately.
QUERIES = {
    "basics": (
        "--query-gpu=uuid",
        "pci.bus_id",
        "ecc.mode.current",
        "ecc.errors.corrected.volatile.total",
        "ecc.errors.uncorrected.volatile.total",
        "retired_pages.pending",
        "pcie.link.width.current",
        "temperature.gpu",
    ),
    "slowdown": ("--query-gpu=uuid", "clocks_event_reasons.active"),
    "fabric": ("--query-gpu=uuid", "fabric.state", "fabric.status"),
    "rows": ("--query-remapped-rows=gpu_uuid", "remapped_rows.pending", "remapped_rows.failure"),
    "recovery": ("--query-gpu=uuid", "gpu_recovery_action"),
}
RECOVERY_ACTION_SINCE = 570
RENAMED_IN = 535  # earlier drivers say clocks_throttle_reasons
BOOLEANS: dict[str | None, bool] = {"Yes": True, "Enabled": True, "1": True, "No": False, "Disabled": False, "0": False}


def gpu_detail(gpus: Gpus, timeout: float) -> GpuDetail:
    # Querying a hung driver again would only leave more stuck processes.
    vitals, errors = ([], {}) if gpus["error"] or not gpus["devices"] else read_vitals(gpus["devices"], timeout)
    version = re.search(r"\s(\d+(\.\d+)+)\s", module_banner())
    switches = len(pci.find(pci.NVIDIA, pci.NVSWITCH))
    service = start("systemctl", "is-active", "nvidia-fabricmanager", timeout=timeout) if switches else None
    return {
        "vitals": vitals,
        "errors": errors,
        "xids": [],
        "module_version": version[1] if version else None,
        "open_module": is_open_module(),
        "cuda_library_version": library_version("libcuda.so.1", timeout),
        "peer_memory_module": has_peer_memory(),
        "switches": switches,
        "fabric_manager": one_line(service.result()[1]) if service else None,
    }


def read_vitals(devices: list[Gpu], timeout: float) -> tuple[list[Vitals], dict[str, str]]:
    driver = kernel.whole_number(devices[0]["driver"].partition(".")[0]) or RENAMED_IN
    wording = "_throttle_" if driver < RENAMED_IN else "_event_"
    programs = {
        name: start("nvidia-smi", ",".join(fields).replace("_event_", wording), FORMAT, timeout=timeout)
        for name, fields in QUERIES.items()
        if name != "recovery" or driver >= RECOVERY_ACTION_SINCE
    }
    nvlink = start("nvidia-smi", "nvlink", "--status", timeout=timeout)
    rows: dict[str, dict[str, str | None]] = {gpu["uuid"]: {} for gpu in devices}
    errors = {}
    for name, program in programs.items():
        output = program.result()[1]
        lines = ([cell.strip() for cell in line.split(",")] for line in output.splitlines())
        answers = {cells[0]: cells[1:] for cells in lines if cells[0] in rows and len(cells) == len(QUERIES[name])}
        for uuid, cells in answers.items():
            rows[uuid].update(zip(QUERIES[name][1:], map(_value, cells)))
        if len(answers) < len(rows) and name != "recovery":  # not every driver of that series has it
            errors[name] = f"it answered for only {len(answers)} of {len(rows)} GPUs" if answers else one_line(output)
    succeeded, output = nvlink.result()
    links = read_nvlinks(output)
    if not (succeeded or links):
        errors["nvlink"] = one_line(output)
    return [_vitals(gpu["index"], rows[gpu["uuid"]], links.get(gpu["index"])) for gpu in devices], errors


def read_nvlinks(output: str) -> dict[int, int]:
    """Count the active NVLinks by GPU index, leaving out GPUs that have none. An idle link may be asleep."""
    parts = re.split(r"^GPU (\d+):.*", output, flags=re.MULTILINE)[1:]
    return {
        int(index): len(re.findall(r"Link \d+: (?:[1-9]|\W?[Ss]leep)", body))
        for index, body in zip(parts[::2], parts[1::2])
        if re.search(r"Link \d+:|all links are inactive", body, re.IGNORECASE)
    }


def _vitals(index: int, row: dict[str, str | None], nvlinks: int | None) -> Vitals:
    address = pci.address_in(row.get("pci.bus_id"))
    reasons = re.fullmatch("0x[0-9a-fA-F]+", row.get("clocks_event_reasons.active") or "")
    return {
        "index": index,
        "slot": pci.slot_of(address) if address else None,
        "ecc_enabled": BOOLEANS.get(row.get("ecc.mode.current")),
        "ecc_corrected": kernel.whole_number(row.get("ecc.errors.corrected.volatile.total")),
        "ecc_uncorrected": kernel.whole_number(row.get("ecc.errors.uncorrected.volatile.total")),
        "retirement_pending": BOOLEANS.get(row.get("retired_pages.pending")),
        "remap_pending": BOOLEANS.get(row.get("remapped_rows.pending")),
        "remap_failed": BOOLEANS.get(row.get("remapped_rows.failure")),
        "pcie_width": kernel.whole_number(row.get("pcie.link.width.current")),
        "temperature": kernel.whole_number(row.get("temperature.gpu")),
        "slowdown_reasons": int(reasons[0], 16) if reasons else None,
        "fabric_state": row.get("fabric.state"),
        "fabric_status": row.get("fabric.status"),
        "nvlinks_up": nvlinks,
        "xgmi_peers": None,
        "recovery_action": row.get("gpu_recovery_action"),
    }


def _value(cell: str) -> str | None:
    return None if cell.strip("[]") in ("", "N/A", "Not Supported") else cell

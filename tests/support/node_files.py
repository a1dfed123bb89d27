"""Make the sysfs, device files and programs of a kind of node, laid out as the kernel and the vendors' drivers do."""

import json
import shutil

from . import ROOT
from .hardware import STATES

VENDORS = {"nvidia": "0x10de", "amd": "0x1002"}
# The PCI ids by which the real libibverbs finds each driver's provider.
NIC_IDS = {"mlx5_core": (0x15B3, 0x1021), "bnxt_en": (0x14E4, 0x1750), "efa": (0x1D0F, 0xEFA1)}
COUNTERS = {
    "mlx5_core": ("counters/link_downed", "counters/symbol_error", "counters/port_xmit_data"),
    "bnxt_en": ("hw_counters/unrecoverable_err", "hw_counters/tx_bytes"),
    "efa": ("hw_counters/rx_drops", "hw_counters/unresponsive_remote_events", "hw_counters/tx_bytes"),
}
MOUNTS = (
    *("sys/class/infiniband", "sys/class/infiniband_verbs", "sys/class/kfd", "sys/class/drm", "sys/bus/pci/devices"),
    *("sys/module", "dev/infiniband", "dev/dri", "dev/kfd"),
)
PROGRAMS = {"dmesg": 'cat "$0.txt"', "systemctl": "echo active", "ibnetdiscover": "exit 1"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


class NodeFiles:
    """The files lie under `root`, where a test can change them while they are mounted."""

    def __init__(self, kind, root, number=0):
        self.kind, self.root, self._number = kind, root, number
        self.smi = {"gpus": [], "processes": []}
        self.gpu_folders = [self._gpu(index) for index in range(kind.gpus)]
        for index, nic in enumerate(kind.nics):
            self._nic(index, nic)
        write(root, {name.lstrip("/"): text for name, text in kind.files.items()})
        write(root / "bin", {name: f"#!/bin/sh\n{line}" for name, line in PROGRAMS.items()} | {"dmesg.txt": ""})
        if kind.gpu.vendor == "nvidia":
            write(root, {"sys/module/nvidia_peermem/refcnt": 0})
            program = (ROOT / "tests/standins/nvidia_smi.py").read_text()
            write(root / "bin", {"nvidia-smi": f"#!/usr/bin/python3 -IS\n{program}"})
            self.save_smi()
        for program in (root / "bin").iterdir():
            program.chmod(0o755)

    def mount_on(self, host):
        for path in MOUNTS:
            if (self.root / path).exists():
                host.mount(self.root / path, f"/{path}")
        for name in self.kind.files:
            host.mount(self.root / name.lstrip("/"), name)
        for program in (self.root / "bin").iterdir():
            if not program.suffix:
                host.install(program.name, f'#!/bin/sh\nexec {program} "$@"\n')
        if self.kind.daemon:
            host.serve(host.install(self.kind.daemon.rpartition("/")[2], "#!/bin/sh\nsleep 600\n").name)
        return self

    def save_smi(self):
        (self.root / "bin/nvidia-smi.json").write_text(json.dumps(self.smi))

    def set_gpu(self, index, fields):
        self.smi["gpus"][index] |= fields
        self.save_smi()

    def add_process(self, gpu, name, mib):
        row = {"gpu_uuid": self.smi["gpus"][gpu]["uuid"], "pid": 4242, "process_name": name, "used_memory": mib}
        self.smi["processes"].append(row)
        self.save_smi()

    def log(self, line):
        with open(self.root / "bin/dmesg.txt", "a") as file:
            file.write(f"{line}\n")

    def port(self, name):
        return self.root / "sys/class/infiniband" / name / "ports/1"

    def cut_xgmi_link(self, first, second):
        for here, there in ((first, second), (second, first)):
            shutil.rmtree(self.root / f"sys/class/kfd/kfd/topology/nodes/{here + 2}/io_links/{there + 1}")

    def _pci(self, address, switch, files):
        """A device under a switch lies below a root port and the switch's two bridges."""
        bus = address[5:7] if switch is None else f"{0x10 * (switch + 1):02x}"
        above = [f"pci0000:{bus}", f"0000:{bus}:01.0"]
        if switch is not None:
            above += [f"0000:{bus[0]}1:00.0", f"0000:{bus[0]}2:{address[6]:0>2}.0"]
        folder = self.root.joinpath("sys/devices", *(["pci0000:00"] if self.kind.is_vm else above), address)
        write(folder, files | {"current_link_width": 16})
        link(self.root / "sys/bus/pci/devices" / address, folder)
        return folder

    def _gpu(self, index):
        model, address = self.kind.gpu, f"0000:{0x10 * (index + 1) + 3:02x}:00.0"
        pci_class = "0x120000" if model.vendor == "amd" else "0x030200"
        files = {"vendor": VENDORS[model.vendor], "device": model.device_id, "class": pci_class}
        folder = self._pci(address, index if model.nvlinks or model.vendor == "amd" else None, files)
        if model.vendor == "amd":
            self._amd_gpu(index, address, folder)
        elif index < (self.kind.visible_gpus or self.kind.gpus):
            self.smi["gpus"].append(self._nvidia_row(index, address))
        return folder

    def _nvidia_row(self, index, address):
        model, driver = self.kind.gpu, self.kind.driver
        row = {"index": index, "uuid": f"GPU-{self._number}-{index}", "name": model.name, "driver_version": driver}
        row |= {"memory.total": model.memory_mib, "memory.used": 0, "compute_cap": model.compute_cap}
        row |= {"pci.bus_id": f"0000{address.upper()}", "pcie.link.width.current": 16, "temperature.gpu": 34}
        row |= {"clocks_event_reasons.active": "0x0000000000000001", "retired_pages.pending": "[N/A]"}
        row |= {"utilization.gpu": 0, "power.draw": 70.1, "clocks.current.sm": 345, "clocks.max.sm": 1980}
        server = {"mig.mode.current": "Disabled", "ecc.mode.current": "Enabled"}
        server |= {f"ecc.errors.{name}.volatile.total": 0 for name in ("corrected", "uncorrected")}
        server |= {"remapped_rows.pending": "No", "remapped_rows.failure": "No"}
        row |= server if model.has_ecc else dict.fromkeys(server, "[N/A]")
        fabric = {"fabric.state": "Completed", "fabric.status": "Success"}
        row |= fabric if model.registers else dict.fromkeys(fabric, "N/A")
        row |= {"gpu_recovery_action": "None"} if driver >= "570" else {}
        return row | {"nvlinks": ["26.562 GB/s"] * model.nvlinks}

    def _amd_gpu(self, index, address, folder):
        """The first two nodes of the topology are CPUs."""
        nodes = self.root / "sys/class/kfd/kfd/topology/nodes"
        write(nodes, {f"{cpu}/properties": "cpu_cores_count 96\nsimd_count 0" for cpu in (0, 1)})
        properties = {"simd_count": 1216, "gfx_target_version": 90402, "vendor_id": 4098, "device_id": 0x74A1}
        properties |= {"location_id": int(address[5:7], 16) << 8, "domain": 0, "drm_render_minor": 128 + 8 * index}
        properties |= {"hive_id": 77, "unique_id": 1000 * (self._number + 1) + index}
        files = {
            "properties": "\n".join(f"{name} {value}" for name, value in properties.items()),
            "gpu_id": 100 + index,
        }
        files["io_links/0/properties"] = "type 2\nnode_to 0"
        others = (other for other in range(self.kind.gpus) if other != index)
        files |= {f"io_links/{other + 1}/properties": f"type 11\nnode_to {other + 2}" for other in others}
        write(nodes / str(index + 2), files)
        files = {"mem_info_vram_total": self.kind.gpu.memory_mib << 20, "mem_info_vram_used": 283 << 20}
        files |= {"current_compute_partition": "SPX", "current_memory_partition": "NPS1", "gpu_busy_percent": 0}
        files |= {f"ras/{block}_err_count": "ue: 0\nce: 0" for block in ("umc", "gfx", "xgmi_wafl")}
        files |= {"ras/gpu_vram_bad_pages": "", "hwmon/hwmon3/temp2_input": 45000}
        write(folder, files | {"hwmon/hwmon3/power1_input": 139_000_000, "hwmon/hwmon3/freq1_input": 132_000_000})
        render = f"renderD{properties['drm_render_minor']}"
        link(self.root / "sys/class/drm" / render / "device", folder)
        write(self.root, {f"dev/dri/{render}": "", "dev/kfd": "", "sys/module/amdgpu/version": "6.12.12"})

    def _nic(self, index, nic):
        same = [other for other in self.kind.nics[:index] if (other.chip, other.beside) == (nic.chip, nic.beside)]
        address = f"0000:{0xA0 + index:02x}:00.0"
        if nic.chip:
            address = f"0000:05:00.{len(same)}"
        elif nic.beside is not None:
            address = f"0000:{0x10 * (nic.beside + 1) + 4 + len(same):02x}:00.0"
        vendor, device_id = NIC_IDS[nic.driver]
        files = {"vendor": f"{vendor:#06x}", "device": f"{device_id:#06x}", "class": "0x020700"}
        files["modalias"] = f"pci:v{vendor:08X}d{device_id:08X}sv{vendor:08X}sd00000000bc02sc07i00"
        device = self._pci(address, nic.beside, files | ({"vpd": nic.vpd} if nic.vpd else {}))
        (drivers := self.root / "sys/drivers" / nic.driver).mkdir(parents=True, exist_ok=True)
        link(device / "driver", drivers)
        self._interfaces(nic, device / "net" / (nic.interface or f"net{index}"))

        folder = self.root / "sys/class/infiniband" / nic.name
        link(folder / "device", device)
        guid = f"{self._number + 1:04x}:0000:0000:{index:04x}"
        write(folder, {"node_type": "1: CA", "node_guid": guid, "fw_ver": "28.41.1000" if nic.model else "0.0.0.0"})
        write(folder, {"hca_type": nic.model, "board_id": f"MT_{nic.model}"} if nic.model else {})
        number, physical = STATES[nic.state]
        files = {"state": f"{number}: {nic.state}", "phys_state": physical, "link_layer": nic.layer}
        files |= {"rate": f"{nic.gbps} Gb/sec (4X NDR)", "gids/0": f"fe80:0000:0000:0000:{guid}", "pkeys/0": "0xffff"}
        if nic.layer == "Ethernet":
            routable = f"0000:0000:0000:0000:0000:ffff:0a{index:02x}:{self._number + 1:04x}"
            files["gids/3"] = routable if nic.has_address else ":".join(["0000"] * 8)
        write(folder / "ports/1", files | dict.fromkeys(COUNTERS[nic.driver], 0))

        verbs = self.root / "sys/class/infiniband_verbs"
        write(verbs, {"abi_version": 6, f"uverbs{index}/dev": f"231:{192 + index}"})
        write(verbs / f"uverbs{index}", {"ibdev": nic.name, "abi_version": nic.verbs_abi})
        link(verbs / f"uverbs{index}/device", device)
        write(self.root / "dev/infiniband", {f"uverbs{index}" if nic.has_device_file else "rdma_cm": ""})

    def _interfaces(self, nic, own):
        own.mkdir(parents=True)
        if nic.under:
            name, driver = nic.under
            (upper := self.root / "sys/devices/virtual/net" / name).mkdir(parents=True, exist_ok=True)
            link(own / "master", upper)
            link(own / f"upper_{name}", upper)
            if driver:
                link(upper / "device/driver", self.root / "sys/drivers" / driver)

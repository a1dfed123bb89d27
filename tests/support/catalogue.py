"""The kinds of node that people rent. `node_files.py` makes a lab host of each; docs/hardware.md has the sources."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class GpuModel:
    name: str
    memory_mib: int
    compute_cap: str
    device_id: str
    nvlinks: int = 0
    registers: bool = False  # with Fabric Manager, as from Hopper on
    has_ecc: bool = True
    vendor: str = "nvidia"


@dataclass(frozen=True)
class Nic:
    name: str
    gbps: int
    layer: str = "InfiniBand"
    state: str = "ACTIVE"
    beside: int | None = None  # the GPU whose PCIe switch it shares
    chip: str | None = None  # equal for the functions of one chip
    driver: str = "mlx5_core"
    model: str | None = "MT4129"
    interface: str | None = None
    under: tuple[str, str | None] | None = None  # the interface above its own, and that one's driver
    has_address: bool = True
    has_device_file: bool = True
    vpd: str | None = None  # None where only root can read it
    verbs_abi: int = 1


@dataclass(frozen=True)
class Kind:
    gpu: GpuModel
    nics: tuple[Nic, ...]
    gpus: int = 8
    visible_gpus: int | None = None
    driver: str = "580.65.06"
    is_vm: bool = False  # its PCI tree is flat
    files: dict[str, str] = field(default_factory=dict)
    daemon: str | None = None

    def with_nics(self, *names, **changes):
        return replace(self, nics=tuple(replace(nic, **changes) if nic.name in names else nic for nic in self.nics))

    def without(self, name):
        return replace(self, nics=tuple(nic for nic in self.nics if nic.name != name))


A100 = GpuModel("NVIDIA A100-SXM4-80GB", 81920, "8.0", "0x20b2", nvlinks=12)
A100_PCIE = GpuModel("NVIDIA A100 80GB PCIe", 81920, "8.0", "0x20b5")
H100 = GpuModel("NVIDIA H100 80GB HBM3", 81559, "9.0", "0x2330", nvlinks=18, registers=True)
H200 = replace(H100, name="NVIDIA H200", memory_mib=143771, device_id="0x2335")
B200 = GpuModel("NVIDIA B200", 183359, "10.0", "0x2901", nvlinks=18, registers=True)
GB200 = replace(B200, name="NVIDIA GB200", memory_mib=189471, device_id="0x2941")
RTX_4090 = GpuModel("NVIDIA GeForce RTX 4090", 24564, "8.9", "0x2684", has_ecc=False)
MI300X = GpuModel("AMD Instinct MI300X", 196592, "gfx942", "0x74a1", vendor="amd")


def rails(names, gbps, **options):
    return tuple(Nic(name, gbps, beside=index, **options) for index, name in enumerate(names))


def mlx5(*numbers):
    return [f"mlx5_{number}" for number in numbers]


ROCE = {"layer": "Ethernet"}
FRONT_END = Nic("mlx5_bond_0", 200, interface="ens1f0", under=("eth0", None), **ROCE)
NVSWITCH_PORTS = tuple(Nic(name, 100, chip="bridge") for name in mlx5(0, 1, 2, 3))
AZURE_VF = Nic("mlx5_8", 100, interface="enP1s1", under=("eth0", "hv_netvsc"), model="MT4122", **ROCE)
EFA_NAMES = [f"rdmap{79 + 17 * gpu + number}s0" for gpu in range(8) for number in range(4)]
EFA = {"layer": "Unknown", "driver": "efa", "model": None}
AWS_PLUGIN = "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net.so"
GIB_SCRIPT = "export NCCL_NET=gIB NCCL_CROSS_NIC=0 NCCL_IB_TC=52\n"
TCPXO_SCRIPT = """\
export NCCL_FASTRAK_IFNAME=eth1,eth2,eth3,eth4,eth5,eth6,eth7,eth8 NCCL_FASTRAK_CTRL_DEV=eth0
export NCCL_TUNER_CONFIG_PATH=$NCCL_LIB_DIR/a3plus_tuner_config.textproto CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7
"""
DGX_COMPUTE, DGX_STORAGE = mlx5(0, 3, 4, 5, 6, 9, 10, 11), mlx5(1, 7)

CATALOGUE = {
    "hgx-a100": Kind(A100, rails(mlx5(*range(8)), 200, model="MT4123"), driver="535.183.01"),
    "hgx-h100": Kind(H100, (*rails(mlx5(0, 1, 4, 5, 6, 7, 8, 9), 400), FRONT_END)),
    "dgx-h100": Kind(
        H100,
        (
            *rails(DGX_COMPUTE, 400),
            *(Nic(name, 400) for name in DGX_STORAGE),
            Nic("mlx5_2", 100, interface="eth0", **ROCE),
            Nic("mlx5_8", 40, state="DOWN", has_address=False, **ROCE),
        ),
    ),
    "h200-roce": Kind(H200, (*rails(mlx5(*range(8)), 400, **ROCE), *(Nic(name, 400) for name in mlx5(8, 9)))),
    "b200-ib": Kind(B200, (*NVSWITCH_PORTS, *rails(mlx5(*range(4, 12)), 400), FRONT_END), driver="570.148.08"),
    "b200-roce": Kind(
        B200,
        (
            *(
                replace(nic, vpd="SMDL=SW_MNG" if index < 2 else "ConnectX7")
                for index, nic in enumerate(NVSWITCH_PORTS)
            ),
            *rails(mlx5(4, 5, 6, 7), 400, **ROCE),
            *(Nic(name, 10, state="DOWN") for name in mlx5(8, 9, 10, 11)),
        ),
    ),
    "gb200": Kind(
        GB200, (*(Nic(name, 400) for name in mlx5(0, 1, 4, 5)), Nic("mlx5_2", 200, interface="eth0", **ROCE)), gpus=4
    ),
    "mi300x-broadcom": Kind(
        MI300X, (*rails([f"bnxt_re{n}" for n in range(8)], 400, driver="bnxt_en", model=None, **ROCE), FRONT_END)
    ),
    "aws-p5": Kind(
        H100,
        tuple(Nic(name, 100, beside=index // 4, **EFA) for index, name in enumerate(EFA_NAMES)),
        files={AWS_PLUGIN: "", "/opt/amazon/efa/lib/libfabric.so.1": ""},
    ),
    "azure-nd": Kind(
        H100,
        (*(Nic(f"mlx5_ib{n}", 400, model="MT4126") for n in range(8)), replace(AZURE_VF, name="mlx5_an0")),
        is_vm=True,
        files={"/opt/microsoft/ndv5-topo.xml": ""},
    ),
    "azure-nc": Kind(A100_PCIE, (AZURE_VF,), gpus=2, is_vm=True, files={"/opt/microsoft/ndv4-topo.xml": ""}),
    "gcp-a3-mega": Kind(
        H100,
        (),
        files={"/var/lib/tcpxo/lib64/nccl-env-profile.sh": TCPXO_SCRIPT},
        daemon="/fts/mtest_fastrak_gpumem_manager",
    ),
    "gcp-a3-ultra": Kind(
        H200,
        rails(mlx5(*range(8)), 400, **ROCE),
        files={"/usr/local/gib/scripts/set_nccl_env.sh": GIB_SCRIPT, "/usr/local/gib/lib64/libnccl-net.so": ""},
    ),
    "container": Kind(H100, rails(mlx5(*range(8)), 400), visible_gpus=4).with_nics(
        *mlx5(4, 5, 6, 7), has_device_file=False
    ),
    "desktop": Kind(RTX_4090, (Nic("mlx5_0", 10, state="DOWN", model="MT4119"),), gpus=2),
}

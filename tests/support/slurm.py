"""A real Slurm on a lab: `login` runs its controller, and the other hosts have two stand-in GPUs each."""

from . import eventually, require
from .hardware import nvidia_smi

# A requeued job waits for cred_expire.
# linuxproc and task/none need no writable cgroup, but slurmd still wants to be told which version there is.
FILES = {
    "slurm.conf": """
ClusterName=lab
SlurmctldHost=login(10.88.0.1)
SlurmUser=root
AuthType=auth/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
KillWait=10
AuthInfo=cred_expire=5
JobRequeue=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
SlurmctldLogFile=/run/slurm/log
SlurmdLogFile=/run/slurm/log
GresTypes=gpu
NodeName=gpu[01-0NODES] NodeAddr=10.88.0.[2-LAST] CPUs=32 RealMemory=8000 Gres=gpu:h100:2
PartitionName=gpu Nodes=ALL Default=YES MaxTime=2-00:00:00 State=UP
PartitionName=short Nodes=ALL MaxTime=01:00:00 State=UP
PartitionName=minute Nodes=ALL MaxTime=1 State=UP
PartitionName=grace Nodes=ALL GraceTime=120 State=UP
PartitionName=cancel Nodes=ALL PreemptMode=CANCEL State=UP
PartitionName=cancel-grace Nodes=ALL PreemptMode=CANCEL GraceTime=120 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF State=UP
""",
    "gres.conf": "Name=gpu Type=h100 File=/run/nvidia[0-1]",
    "cgroup.conf": "CgroupPlugin=cgroup/v1",
}

MUNGED = "munged --force --key-file=/etc/slurm/munge.key --log-file=/run/munge/log --seed-file=/run/munge/seed"
RESTART_SLURMD = f"{MUNGED} && slurmd"
BOOT = """
set -e
ip address add 10.88.0.{number}/24 dev {host.fabric_interface}
ip rule add priority 1 to 10.88.0.0/24 lookup main
mkdir /run/munge /run/slurm
mknod /run/nvidia0 c 1 3
mknod /run/nvidia1 c 1 3
{munged}
{daemon}
"""


def slurm_lab(make_lab, nodes=2, proctrack="linuxproc"):
    """The lab's `inventory` then lists the partition. Compute nodes accept no SSH."""
    require("slurmctld", "slurmd", "munged", "sbatch")
    lab = make_lab(["login", *(f"gpu0{number + 1}" for number in range(nodes))], shared_home=True)
    settings = lab.dir / "slurm"
    settings.mkdir()
    for name, text in {**FILES, "munge.key": "not a secret " * 8}.items():
        text = text.replace("proctrack/linuxproc", f"proctrack/{proctrack}")
        (settings / name).write_text(text.replace("NODES", str(nodes)).replace("LAST", str(nodes + 1)) + "\n")
    for number, host in reversed(list(enumerate(lab.hosts, 1))):
        host.mount(settings, "/etc/slurm")
        if number > 1:
            host.stop_sshd()
            host.install("nvidia-smi", nvidia_smi(2))
        daemon = "slurmd" if number > 1 else "slurmctld"
        booted = host.run(["bash", "-c", BOOT.format(host=host, number=number, munged=MUNGED, daemon=daemon)])
        assert booted.returncode == 0, booted.stdout
    eventually(lambda: ask(lab, "sinfo", "-h", "-p", "gpu", "-o", "%T %D") == f"idle {nodes}", "Slurm's nodes")
    lab.inventory = lab.dir / "slurm.muster.yml"
    lab.inventory.write_text(
        f"plugin: muster.cluster.nodes\nsource: slurm\npartition: gpu\nlogin: login\nssh_args: -F {lab.ssh_config}\n"
    )
    return lab


def ask(lab, *argv):
    return lab.hosts[0].run(argv).stdout.strip()

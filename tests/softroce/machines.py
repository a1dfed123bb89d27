"""Turns the hosts of a lab into emulated machines, on the lab's own two switches."""

import subprocess

import yaml
from support import eventually, require

from .image import image

# Run in the host. It gives its links and its addresses to the machine that it holds.
BRIDGES = """
ip address flush dev eth0
ip address flush dev {host.fabric_interface}
echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
for link in eth0 {host.fabric_interface}; do
  ip link add br-$link up type bridge mcast_snooping 0
  ip tuntap add tap-$link mode tap
  ip link set tap-$link up master br-$link
  ip link set $link master br-$link
done
"""

INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
hostname {host.name}
modprobe -a virtio_net rdma_rxe ib_uverbs crc32_generic
echo 0 >/proc/sys/net/ipv6/conf/eth1/accept_dad
for link in lo eth0 eth1; do ip link set $link up; done
ip address add {host.address}/16 dev eth0
ip route add default via 10.77.0.1
ip address add {fabric} dev eth1
rdma link add rxe0 type rxe netdev eth1
mkdir -p /run/sshd /root/.ssh
echo '{identity}' >/root/.ssh/authorized_keys
echo "host key: $(cat /etc/ssh/ssh_host_ed25519_key.pub) ."
exec /usr/sbin/sshd -D -e
"""


def boot(lab, ipv6):
    """The lab's inventory then reaches the machines. Between them lies one link, with IPv6 alone or with IPv4."""
    require("qemu-system-x86_64", "mmdebstrap", "mke2fs")
    parts = image()
    consoles = [_start(lab, host, index, parts, ipv6) for index, host in enumerate(lab.hosts)]
    keys = []
    for host, console in zip(lab.hosts, consoles, strict=True):
        eventually(lambda log=console: "Server listening" in log.read_text(), f"{host.name} to boot", timeout=500)
        key = console.read_text().partition("host key: ")[2].split()[:2]
        keys.append(f"{host.address} {' '.join(key)}\n")
    lab.known_hosts.write_text("".join(keys))
    inventory = yaml.safe_load(lab.inventory.read_text())
    inventory["cluster"]["vars"] |= {"ansible_timeout": 120, "ansible_python_interpreter": "/usr/bin/python3"}
    lab.inventory.write_text(yaml.safe_dump(inventory))


def _start(lab, host, index, parts, ipv6):
    host.sandbox.must("sh", "-ec", BRIDGES.format(host=host))
    fabric = f"{host.fabric_address}/64" if ipv6 else f"192.168.77.{10 + index}/24"
    identity = lab.identity.with_suffix(".pub").read_text().strip()
    script, console = host.home / "init", host.home / "console"
    script.write_text(INIT.format(host=host, fabric=fabric, identity=identity).ljust(4096, "\n"))
    console.touch()
    # Debian's kernel hangs under nested KVM. The second disk is the script that the machine boots into.
    command = ["qemu-system-x86_64", "-accel", "tcg", "-m", "768", "-display", "none", "-serial", f"file:{console}"]
    command += ["-kernel", parts / "kernel", "-initrd", parts / "initrd"]
    command += ["-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 init=/bin/sh -- /dev/vdb"]
    for disk in (parts / "disk", script):
        command += ["-drive", f"file={disk},format=raw,if=virtio,snapshot=on"]
    for number, link in enumerate(("eth0", host.fabric_interface)):
        nic = f"tap,ifname=tap-{link},script=no,downscript=no,model=virtio-net-pci,mac=52:54:00:00:0{number}:0{index}"
        command += ["-nic", nic]
    host.popen(command, stdout=subprocess.DEVNULL, stderr=None)
    return console

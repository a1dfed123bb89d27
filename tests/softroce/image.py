"""The disk and the kernel of a Soft-RoCE machine."""

import shutil
import subprocess

from support.cache import cached

PACKAGES = "linux-image-amd64,kmod,iproute2,ibverbs-providers,perftest,openssh-server,python3,procps"


def image():
    """A folder with `disk`, `kernel` and `initrd`. The first call takes minutes."""
    return cached("soft-roce", PACKAGES, _build)


def _build(folder):
    root = folder / "root"
    # The default initramfs holds every driver, and unpacking it takes an emulated CPU half a minute.
    small = 'mkdir -p "$1/etc/initramfs-tools/conf.d"; cd "$1/etc/initramfs-tools"; echo MODULES=list >conf.d/small'
    drivers = 'printf "virtio_pci\\nvirtio_blk\\next4\\n" >>"$1/etc/initramfs-tools/modules"'
    hooks = [f"--essential-hook={small}", f'--customize-hook={drivers}; chroot "$1" update-initramfs -u']
    subprocess.run(["mmdebstrap", "--variant=minbase", f"--include={PACKAGES}", *hooks, "bookworm", root], check=True)
    shutil.copy(root / "vmlinuz", folder / "kernel")
    shutil.copy(root / "initrd.img", folder / "initrd")
    subprocess.run(["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "2G"], check=True)
    shutil.rmtree(root)

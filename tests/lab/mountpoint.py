"""Create PATH as a `folder` or `file` mount point inside a host, without writing to the machine's file systems."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def make_writable(folder):
    """Cover a folder with a tmpfs that shows the same entries. An overlay would be simpler, but not on sysfs."""
    if folder in (Path("/"), Path("/proc")):
        sys.exit(f"The lab cannot add an entry to {folder} itself. Choose a path further down, such as under /mnt.")
    cover = Path(tempfile.mkdtemp(dir="/run"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", cover], check=True)
    for entry in folder.iterdir():
        if entry.is_symlink():
            (cover / entry.name).symlink_to(os.readlink(entry))
        else:
            create(cover / entry.name, entry.is_dir())
            subprocess.run(["mount", "--rbind", entry, cover / entry.name], check=True)
    subprocess.run(["mount", "--move", cover, folder], check=True)


def create(path, is_folder):
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_folder:
        path.mkdir()
    else:
        path.touch()


def main(target, kind, scratch):
    path = Path(target).resolve()
    if not path.exists():
        if not path.is_relative_to(scratch):
            make_writable(next(parent for parent in path.parents if parent.exists()))
        create(path, kind == "folder")


if __name__ == "__main__":
    main(*sys.argv[1:])

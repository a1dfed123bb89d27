"""Give a sandbox its own host name, accounts, home and SSH keys."""

import os
import subprocess
import uuid
from pathlib import Path

USER, USER_ID = "trainer", 47011


def write_etc(folder, name, home):
    """Write a machine's /etc files into `folder`, and return the script that mounts them when run there."""
    users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
    files = {
        # ssh and sshd take the home from here, not from $HOME.
        "passwd": "\n".join([f"root:x:0:0:root:{home}:/bin/bash", *users]),
        "hosts": f"127.0.0.1 localhost\n127.0.1.1 {name}\n::1 localhost ip6-localhost",
        "hostname": name,
        "machine-id": uuid.uuid4().hex,
        "resolv.conf": "",
    }
    home.mkdir(parents=True, exist_ok=True)
    script = [f"echo {name} >/proc/sys/kernel/hostname"]
    for file, text in files.items():
        (folder / file).write_text(text + "\n")
        if Path("/etc", file).exists():
            script.append(f"mount --bind {file} /etc/{file}")
    return "\n".join(script)


def add_user(folder, home):
    """Give the machine whose files are in `folder` an account without root."""
    with (folder / "passwd").open("a") as passwd:
        passwd.write(f"{USER}:*:{USER_ID}:{USER_ID}::{home}:/bin/bash\n")
    home.mkdir(exist_ok=True)
    os.chown(home, USER_ID, USER_ID)


def make_key(path):
    """Write a key pair and return the public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()

"""What makes a sandbox look like a machine of its own: its name, its home and its keys."""

import subprocess
import uuid
from pathlib import Path


def personalise(folder, name, home):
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


def make_key(path):
    """Write a key pair and return the public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()

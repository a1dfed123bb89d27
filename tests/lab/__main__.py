"""Open a shell, or run a command, on the controller of a new lab. The lab is removed when it exits."""

import argparse
import os
import signal
import sys
from pathlib import Path

from . import Lab, unavailable


def main():
    parser = argparse.ArgumentParser(prog="python -m lab", description=__doc__)
    parser.add_argument("--hosts", type=int, default=2, metavar="N", help="how many hosts (default: 2)")
    parser.add_argument("--shared-home", action="store_true", help="give all hosts one home, as on NFS")
    parser.add_argument("command", nargs="*", help="put -- before it (default: a shell)")
    options = parser.parse_args()
    if options.hosts < 1:
        parser.error("--hosts must be 1 or more")
    if reason := unavailable():
        sys.exit(f"Cannot start: {reason}.")
    with Lab(options.hosts, options.shared_home) as lab:
        (lab.home / ".ssh").mkdir()
        (lab.home / ".ssh/config").symlink_to(lab.ssh_config)
        if not options.command:
            for host in lab.hosts:
                print(f"{host.name}  {host.address}  {host.fabric_interface} {host.fabric_address}  {host.home}")
            print("Try `ssh node-0` or `ansible cluster -m ping`. `exit` removes the lab.", flush=True)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
        status = lab.popen(
            options.command or ["bash"],
            env={"ANSIBLE_INVENTORY": lab.inventory, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            cwd=Path.cwd(),
            stdin=None,
            stdout=None,
            stderr=None,
            start_new_session=False,
        ).wait()
    return status if status >= 0 else 128 - status


sys.exit(main())

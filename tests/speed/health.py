"""How long health.yml takes against a pipelined play of one ping: PYTHONPATH=tests python -m speed.health [HOSTS]"""

import statistics
import sys
import time

from lab import Lab

ROUNDS = 3
SETTINGS = {
    "ANSIBLE_PIPELINING": 1,
    "ANSIBLE_FORKS": 16,
    "ANSIBLE_SSH_ARGS": "-o ControlMaster=auto -o ControlPersist=1h",
}


def seconds(lab, playbook):
    began = time.monotonic()
    result = lab.playbook(playbook, env=SETTINGS, timeout=1800)
    assert result.returncode == 0, result.stdout
    return time.monotonic() - began


def main(hosts="64"):
    with Lab(hosts=int(hosts)) as lab:
        ping = lab.dir / "ping.yml"
        ping.write_text("- {hosts: cluster, gather_facts: false, tasks: [ansible.builtin.ping: ]}")
        seconds(lab, ping)  # opens the SSH connections
        ratios = []
        for _ in range(ROUNDS):
            floor, ours = seconds(lab, ping), seconds(lab, "health")
            ratios.append(ours / floor)
            print(f"ping {floor:.1f} s, health {ours:.1f} s", flush=True)
        print(f"median ratio on {hosts} hosts: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

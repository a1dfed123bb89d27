"""A test cluster of hosts in Linux namespaces, each with a real sshd. See docs/testing.md."""

from .cluster import Lab, unavailable
from .host import Host, Process

__all__ = ["Host", "Lab", "Process", "unavailable"]

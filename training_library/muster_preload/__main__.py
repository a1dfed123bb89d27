"""`python -m muster_preload PADDING`. preload.sh starts it, and gives its settings in the environment."""

import os
import sys

# A file of the job such as random.py must not replace a module that the server needs.
if not getattr(sys.flags, "safe_path", False) and sys.path[0] == os.getcwd():
    del sys.path[0]

from .server import main

main()

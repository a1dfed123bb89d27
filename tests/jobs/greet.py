"""Says where it runs, and leaves a small file and a copy of each argument in out/."""

import getpass
import platform
import shutil
import sys
from pathlib import Path

import muster

greeting = f"rank {muster.rank()} of {muster.world_size()} is {getpass.getuser()} on Python {platform.python_version()}"
print(greeting)
Path("out").mkdir(exist_ok=True)
Path(f"out/rank-{muster.rank()}").write_text(greeting)
for name in sys.argv[1:] if muster.rank() == 0 else ():
    shutil.copy(name, "out")

"""Write what stands in for nanoGPT, a GPU and a build of nccl-tests into the folder that the argument names."""

import shutil
import sys
from pathlib import Path

from support import hardware, workloads

# Without torch, so that no container installs it. Rank 0 saves only once the other rank has reached it, on SIGTERM.
TRAIN = """
import os, pathlib, signal, socket, sys
meeting = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if os.environ["RANK"] == "0":
    peer = socket.create_server(meeting).accept()[0].makefile().read()
    print(f"{socket.gethostname()} met {peer}")
else:
    while (line := socket.socket()).connect_ex(meeting):
        signal.sigtimedwait([], 0.05)
    line.sendall(socket.gethostname().encode())
    line.close()
signal.sigwait([signal.SIGTERM])
if os.environ["RANK"] == "0":
    out = pathlib.Path(next(word[10:] for word in sys.argv if word.startswith("--out_dir=")))
    out.mkdir(exist_ok=True)
    (out / "ckpt.pt").write_text(f"{socket.gethostname()} met {peer}")
"""

ALL_REDUCE_PERF = """#!/bin/sh
# A build counts only if it holds the name MPI_Init.
[ "$1" = --help ] && exit
echo "# nThread 1 nGpus 2"
printf '#  Rank %s on here\\n' 0 1
size=$2
while [ "$size" -le "$4" ]; do
  echo "$size $((size / 4)) float sum -1 10.0 200.0 370.0 0 10.0 200.0 370.0 0"
  size=$((size * 4))
done
echo "# Out of bounds values : 0 OK"
"""

folder = Path(sys.argv[1])
shutil.rmtree(folder, ignore_errors=True)
folder.mkdir()
workloads.stand_in_nanogpt(folder)
workloads.commit(folder / "repo", {"train.py": TRAIN})
for name, text in {"nvidia-smi": hardware.nvidia_smi(gpus=2), "all_reduce_perf": ALL_REDUCE_PERF}.items():
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)

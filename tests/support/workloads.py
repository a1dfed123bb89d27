"""Settings for set-up, and a repository of our own that has nanoGPT's layout and its restrictions."""

import os
import subprocess

from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES

TEXT = "Öl und Salz, said the gull, and flew on.\n" * 80

# Strict about types and about `=`, as nanoGPT is.
OPTIONS = """
import ast, sys
for word in sys.argv[1:]:
    if "=" not in word:
        exec(open(word).read())
        continue
    name, text = word[2:].split("=")
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        value = text
    assert type(value) is type(globals()[name]), word
    globals()[name] = value
"""

# Assumes a GPU, wants accumulation to divide by the world size, and saves only when it evaluates.
TRAIN = """
import os, torch
from torch.nn.parallel import DistributedDataParallel as DDP
device = "cuda"
backend, dtype, out_dir, init_from, dataset = "nccl", "float16", "out", "scratch", "none"
max_iters = eval_interval = eval_iters = warmup_iters = lr_decay_iters = gradient_accumulation_steps = 1001
n_layer = n_head = n_embd = block_size = batch_size = 8
compile, always_save_checkpoint, dropout = True, False, 0.5
exec(open("configurator.py").read())
if "RANK" in os.environ:
    torch.distributed.init_process_group(backend)
    slot = int(os.environ["LOCAL_RANK"])
    device = f"cuda:{slot}"
    torch.cuda.set_device(device)
    assert gradient_accumulation_steps % torch.distributed.get_world_size() == 0
net = DDP(torch.nn.Linear(1, 1).to(device), device_ids=[slot])
size = os.path.getsize(f"data/{dataset}/train.bin")
for step in range(max_iters + 1):
    net(torch.ones(1)).sum().backward()
    if step and step % eval_interval == 0 and always_save_checkpoint and os.environ["RANK"] == "0":
        os.makedirs(out_dir, exist_ok=True)
        torch.save(step, f"{out_dir}/ckpt.pt")
        print(f"saved {step} on {device} after {size} bytes")
torch.distributed.destroy_process_group()
"""

PREPARE = """
import pathlib, requests
here = pathlib.Path(__file__).parent
(here / "train.bin").write_bytes((here / "input.txt").read_text().encode())
"""

SAMPLE = """
import tiktoken
out_dir, device, start, num_samples, max_new_tokens = "out", "cuda", "", 10, 500
exec(open("configurator.py").read())
print("Loading from", out_dir)
known = {letter: letter for letter in map(chr, range(128))}
prompt = "".join(known[letter] for letter in open(start[len("FILE:"):], encoding="utf-8").read())
for _ in range(num_samples):
    print(prompt + "x" * max_new_tokens)
    print("-" * 15)
"""

FILES = {
    ".gitignore": "*.pt\n",
    "configurator.py": OPTIONS,
    "config/train_shakespeare_char.py": "out_dir, dataset = 'out-shakespeare-char', 'shakespeare_char'\n",
    "data/shakespeare_char/prepare.py": PREPARE,
    "sample.py": SAMPLE,
    "train.py": TRAIN,
}


def settings(**variables):
    return read_settings(ROLES, variables, lambda value: value)


def git(repository, *words):
    command = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.strip()


def commit(repository, files):
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Change")
    return git(repository, "rev-parse", "HEAD")


def stand_in_nanogpt(folder):
    """Returns the variables that make the nanogpt workload use it."""
    (folder / "repo").mkdir()
    git(folder / "repo", "init", "--initial-branch=main")
    commit(folder / "repo", FILES)
    (folder / "text.txt").write_text(TEXT)
    return {"nanogpt_repo": str(folder / "repo"), "nanogpt_data": str(folder / "text.txt")}

"""A stand-in for nvidia-smi. As the real one does, it answers by field name, and refuses a query for an unknown name.

It reads the JSON file beside the program: `gpus` and `processes` hold rows of fields, and `status` is its exit code.
"""

import json
import sys

with open(f"{sys.argv[0]}.json") as file:
    state = json.load(file)
kind, _, names = sys.argv[1].partition("=")
if kind == "nvlink":
    for gpu in state["gpus"]:
        print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
        for link, speed in enumerate(gpu["nvlinks"]):
            print(f"\t Link {link}: {speed}")
else:
    for row in state["processes" if kind == "--query-compute-apps" else "gpus"]:
        row.setdefault("gpu_uuid", row.get("uuid"))
        if unknown := [name for name in names.split(",") if name not in row]:
            print(f'Field "{unknown[0]}" is not a valid field to query.')
            sys.exit(2)
        print(", ".join(str(row[name]) for name in names.split(",")))
print(state.get("warning", ""), end="")
sys.exit(state.get("status", 0))

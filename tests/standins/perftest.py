#!/usr/bin/python3 -S
"""Stands in for ib_write_bw and ib_write_lat. The two ends connect over TCP as the real ones do, and move no data.

~/perftest.json holds `options`, those that this build knows; `gbps`, by device, where 0 is a dead link; and `hang`.
"""

import json
import os
import socket
import sys
import time

with open(os.path.expanduser("~/perftest.json")) as file:
    host = json.load(file)
words = sys.argv[1:]
if "--help" in words:
    sys.exit("Usage: " + " ".join(host["options"]))
for word in words:
    if word.startswith(("--ipv6", "--use_")) and not any(word.startswith(known) for known in host["options"]):
        sys.exit(f"unrecognized option '{word}'")
if "--use_data_direct" in words and "--use_cuda_dmabuf" not in words:
    sys.exit(" DMABUF must be enabled in order to use Data Direct")

family = socket.AF_INET6 if "--ipv6-addr" in words else socket.AF_INET
device, port = words[words.index("-d") + 1], int(words[words.index("-p") + 1])
if words[-2] == "-p":
    with socket.create_server(("", port), family=family) as server:
        while host.get("hang"):
            time.sleep(1)
        line = server.accept()[0]
else:
    line = socket.socket(family)
    line.connect((words[-1], port))
own = host.get("gbps", {}).get(device, 390)
line.sendall(f"{device} {own}\n".encode())
their_device, theirs = line.makefile().readline().split()
gbps = min(own, float(theirs))
if their_device != device or not gbps:
    sys.exit(" Completion with error at client\n Failed status 12: wr_id 0 syndrom 0x81")
if sys.argv[0].endswith("lat"):
    print(" #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n 2 1000 1.6 3.0 1.75 1.8")
else:
    print(" #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]")
    print(f" 1048576 9000 0.00 {gbps:.2f} 0.04")
print("-" * 80)

---
plugin: muster.cluster.nodes
source: slurm
partition: gpu
# login: me@login.example.com  # without it, this machine is the login node

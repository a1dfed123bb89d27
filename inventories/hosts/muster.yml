---
# Any machines that you can reach with ssh. Copy this folder and put in your own.
plugin: muster.cluster.nodes
source: hosts
hosts:
  - gpu-[01-04].example.com
user: ubuntu
# ssh_args: -J gateway.example.com

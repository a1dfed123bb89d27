---
# The VMs of a Crusoe InfiniBand partition. The key and the project come from ~/.crusoe/config.
plugin: muster.cluster.nodes
source: crusoe
partition: training

---
# The VMs of a virtual cluster at Elice. The token and the zone come from ~/.eci/config.yaml.
plugin: muster.cluster.nodes
source: elice
cluster: training

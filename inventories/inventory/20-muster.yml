---
# Makes a cluster of hosts from the files before this one, reached by their own connection variables.
plugin: muster.cluster.nodes
source: inventory
hosts: workers

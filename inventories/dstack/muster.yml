---
# The instances of a dstack fleet. The server and the token come from ~/.dstack/config.yml.
plugin: muster.cluster.nodes
source: dstack
fleet: training

---
# The instances of an SF Compute InfiniBand partition, which provision.yml can create.
# Export your token as SF_API_KEY.
plugin: muster.cluster.nodes
source: sfcompute
partition: training
user: root

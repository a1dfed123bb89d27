---
- name: Set up the smoke workload
  muster.cluster.node_setup:
    step: build
    target: smoke

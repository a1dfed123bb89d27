---
- name: Set up the nanoGPT workload
  muster.cluster.node_setup:
    step: build
    target: nanogpt

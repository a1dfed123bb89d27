---
- name: Build the Python environment
  muster.cluster.node_setup:
    step: build
    target: venv

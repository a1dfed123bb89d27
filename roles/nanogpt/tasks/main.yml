---
- name: The settings are valid
  muster.cluster.node_setup:
    step: plan_nanogpt
  run_once: true  # noqa: run-once[task]

- name: The nodes are ready to train nanoGPT
  muster.cluster.node_setup:
    step: build

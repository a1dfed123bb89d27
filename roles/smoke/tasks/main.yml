---
- name: The settings are valid
  muster.cluster.node_setup:
    step: plan_smoke
  run_once: true  # noqa: run-once[task]

- name: The nodes are ready to train the smoke model
  muster.cluster.node_setup:
    step: build

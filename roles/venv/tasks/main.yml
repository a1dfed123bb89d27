---
- name: The settings are valid
  muster.cluster.node_setup:
    step: plan_venv
  run_once: true  # noqa: run-once[task]

- name: The Python environment is ready
  muster.cluster.node_setup:
    step: build

---
- name: The nodes have listed their runs
  muster.cluster.status:
    step: list

- name: The run is chosen
  muster.cluster.status:
    step: choose
  run_once: true

- name: The logs are here
  muster.cluster.status:
    step: collect

- name: The run is recorded
  muster.cluster.status:
    step: report
  run_once: true

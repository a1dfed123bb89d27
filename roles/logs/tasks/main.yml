---
- name: The nodes have listed their runs
  muster.cluster.logs:
    step: list

- name: The run is chosen
  muster.cluster.logs:
    step: choose
  run_once: true

- name: The last lines are read
  muster.cluster.logs:
    step: read

- name: The output is shown
  muster.cluster.logs:
    step: show
  run_once: true

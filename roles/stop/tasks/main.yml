---
- name: The nodes have listed their runs
  muster.cluster.stop:
    step: list

- name: The run is chosen
  muster.cluster.stop:
    step: choose
  run_once: true

- name: The job has stopped
  muster.cluster.stop:
    step: stop

- name: The run is recorded
  muster.cluster.stop:
    step: report
  run_once: true

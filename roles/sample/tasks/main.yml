---
- name: The nodes have listed their runs
  muster.cluster.sample:
    step: list

- name: The run is chosen
  muster.cluster.sample:
    step: choose
  run_once: true
  register: __sample_run

- name: The model has written some text
  muster.cluster.sample:
    step: sample
  run_once: true
  delegate_to: "{{ __sample_run.node_0 }}"

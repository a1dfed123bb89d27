---
- name: List the runs
  muster.cluster.sample:
    step: list
  register: __sample

- name: Choose the run
  muster.cluster.sample:
    step: choose
  run_once: "{{ __sample.joined is defined }}"

- name: Sample the model
  muster.cluster.sample:
    step: sample

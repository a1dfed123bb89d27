---
- name: List the runs
  muster.cluster.status:
    step: list
  register: __status

- name: Choose the run
  muster.cluster.status:
    step: choose
  run_once: "{{ __status.joined is defined }}"

- name: Collect the logs
  muster.cluster.status:
    step: collect

- name: Record the run
  muster.cluster.status:
    step: report
  run_once: "{{ __status.joined is defined }}"

---
- name: List the runs
  muster.cluster.logs:
    step: list
  register: __logs

- name: Choose the run
  muster.cluster.logs:
    step: choose
  run_once: "{{ __logs.joined is defined }}"

- name: Read the last lines
  muster.cluster.logs:
    step: read

- name: Show the output
  muster.cluster.logs:
    step: show
  run_once: "{{ __logs.joined is defined }}"

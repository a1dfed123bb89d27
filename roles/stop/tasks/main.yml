---
- name: List the runs
  muster.cluster.stop:
    step: list
  register: __stop

- name: Choose the run
  muster.cluster.stop:
    step: choose
  run_once: "{{ __stop.joined is defined }}"

- name: Stop the job
  muster.cluster.stop:
    step: stop

- name: Record the run
  muster.cluster.stop:
    step: report
  run_once: "{{ __stop.joined is defined }}"

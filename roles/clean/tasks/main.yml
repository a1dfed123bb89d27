---
- name: List the runs
  muster.cluster.clean:
    step: list
  register: __clean

- name: Find the runs that have ended
  muster.cluster.clean:
    step: choose
  run_once: "{{ __clean.joined is defined }}"

- name: Measure the disk use
  muster.cluster.clean:
    step: measure

- name: Confirm the removal
  muster.cluster.clean:
    step: ask
  run_once: "{{ __clean.joined is defined }}"

- name: Remove ended runs and unused environments
  muster.cluster.clean:
    step: remove

- name: Report the removal
  muster.cluster.clean:
    step: report
  run_once: "{{ __clean.joined is defined }}"

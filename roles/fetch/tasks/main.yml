---
- name: List the runs
  muster.cluster.fetch:
    step: list
  register: __fetch

- name: Choose the run
  muster.cluster.fetch:
    step: choose
  run_once: "{{ __fetch.joined is defined }}"

- name: List the saves
  muster.cluster.fetch:
    step: scan

- name: Choose the saves to fetch
  muster.cluster.fetch:
    step: plan
  run_once: "{{ __fetch.joined is defined }}"

- name: List the files
  muster.cluster.fetch:
    step: manifest

- name: Choose a node for each file
  muster.cluster.fetch:
    step: assign
  run_once: "{{ __fetch.joined is defined }}"

- name: Download and verify the files
  muster.cluster.fetch:
    step: download

- name: Report what was fetched
  muster.cluster.fetch:
    step: report
  run_once: "{{ __fetch.joined is defined }}"

- name: Mark the checkpoint as fetched
  muster.cluster.fetch:
    step: mark

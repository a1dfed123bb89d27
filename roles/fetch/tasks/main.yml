---
- name: The nodes have listed their runs
  muster.cluster.fetch:
    step: list

- name: The run is chosen
  muster.cluster.fetch:
    step: choose
  run_once: true

- name: List the saves
  muster.cluster.fetch:
    step: scan

- name: Choose the saves to fetch
  muster.cluster.fetch:
    step: plan
  run_once: true

- name: The files are listed
  muster.cluster.fetch:
    step: offer

- name: Each file has one node to come from
  muster.cluster.fetch:
    step: assign
  run_once: true

- name: The files are here and verified
  muster.cluster.fetch:
    step: download

- name: Nothing is missing
  muster.cluster.fetch:
    step: report
  run_once: true

- name: The nodes know that the checkpoint is home
  muster.cluster.fetch:
    step: mark

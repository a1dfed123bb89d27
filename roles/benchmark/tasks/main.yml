---
- name: The settings are valid
  muster.cluster.benchmark:
    step: request
  run_once: true # noqa: run-once[task]

- name: The nodes are probed
  muster.cluster.benchmark:
    step: survey

- name: No job would be disturbed
  muster.cluster.benchmark:
    step: admit
  run_once: true # noqa: run-once[task]

- name: The nodes have the tests
  muster.cluster.benchmark:
    step: setup

- name: The nodes are paired
  muster.cluster.benchmark:
    step: plan
  run_once: true # noqa: run-once[task]

- name: The pairs are being tested
  muster.cluster.benchmark:
    step: start

- name: The pairs' results are here
  muster.cluster.benchmark:
    step: collect

- name: The suspects have new partners
  muster.cluster.benchmark:
    step: plan
  run_once: true # noqa: run-once[task]

- name: The suspects are being tested
  muster.cluster.benchmark:
    step: start

- name: The suspects' results are here
  muster.cluster.benchmark:
    step: collect

- name: The sound nodes are known
  muster.cluster.benchmark:
    step: plan
  run_once: true # noqa: run-once[task]

- name: The sound nodes are being tested together
  muster.cluster.benchmark:
    step: start

- name: Their results are here
  muster.cluster.benchmark:
    step: collect

- name: No node or rail is at fault
  muster.cluster.benchmark:
    step: report
  run_once: true # noqa: run-once[task]

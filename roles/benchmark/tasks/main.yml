---
- name: Probe the nodes
  muster.cluster.benchmark:
    step: probe
  register: __benchmark

- name: Check the settings, and that the nodes are idle
  muster.cluster.benchmark:
    step: check
  run_once: "{{ __benchmark.joined is defined }}"

- name: Install the tests
  muster.cluster.benchmark:
    step: setup

- name: Pair the nodes
  muster.cluster.benchmark:
    step: plan
  run_once: "{{ __benchmark.joined is defined }}"

- name: Start the tests of nodes and pairs
  muster.cluster.benchmark:
    step: start

- name: Wait for the burn-in, if there is one
  muster.cluster.benchmark:
    step: wait
  run_once: "{{ __benchmark.joined is defined }}"

- name: Collect the results of nodes and pairs
  muster.cluster.benchmark:
    step: collect

- name: Pair the suspect nodes with healthy ones
  muster.cluster.benchmark:
    step: plan
  run_once: "{{ __benchmark.joined is defined }}"

- name: Start the retests
  muster.cluster.benchmark:
    step: start

- name: Collect the results of the retests
  muster.cluster.benchmark:
    step: collect

- name: Select the healthy nodes
  muster.cluster.benchmark:
    step: plan
  run_once: "{{ __benchmark.joined is defined }}"

- name: Start the cluster tests
  muster.cluster.benchmark:
    step: start

- name: Collect the results of the cluster tests
  muster.cluster.benchmark:
    step: collect

- name: Report the results
  muster.cluster.benchmark:
    step: report
  run_once: "{{ __benchmark.joined is defined }}"

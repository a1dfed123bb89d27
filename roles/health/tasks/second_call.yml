---
- name: Choose each node's neighbours
  muster.cluster.health:
    step: pair
  run_once: "{{ __health.joined is defined }}"

- name: Connect to the neighbours
  muster.cluster.health:
    step: reach

- name: Evaluate the health checks
  ansible.builtin.import_tasks: report.yml

---
- name: Each node has its neighbours
  muster.cluster.health:
    step: pair
  run_once: true # noqa: run-once[task] (the fabric is the subnet that all nodes share)

- name: The nodes have tried their neighbours
  muster.cluster.health:
    step: reach

- name: The nodes are judged
  ansible.builtin.import_tasks: report.yml

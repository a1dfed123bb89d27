---
- name: The nodes are healthy
  muster.cluster.health:
    step: report
  run_once: true # noqa: run-once[task] (nodes are compared with their peers)

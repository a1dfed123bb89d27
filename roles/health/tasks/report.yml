---
- name: Evaluate the health checks and write the report
  muster.cluster.health:
    step: report
  run_once: "{{ __health.joined is defined }}"

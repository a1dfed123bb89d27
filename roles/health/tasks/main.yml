---
- name: Start the health check
  muster.cluster.health:
    step: join
  register: __health

- name: Choose the checks
  muster.cluster.health:
    step: choose
  run_once: "{{ __health.joined is defined }}"

- name: Probe the nodes
  muster.cluster.health:
    step: read

# A `when` would print a skipped task for each host, and cost about as much as running it.
- name: Evaluate the health checks
  ansible.builtin.import_tasks: "{{ 'second_call' if health_second_call is defined and health_second_call | bool else 'report' }}.yml"

---
- name: The checks are chosen
  muster.cluster.health:
    step: choose
  run_once: true # noqa: run-once[task] (a bad variable is refused once)

- name: The nodes have been read
  muster.cluster.health:
    step: read

# A `when` would print a skipped task for each host, and cost about as much as running it.
- name: The nodes are judged
  ansible.builtin.import_tasks: "{{ 'second_call' if health_second_call is defined and health_second_call | bool else 'report' }}.yml"

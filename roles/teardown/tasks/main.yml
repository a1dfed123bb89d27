---
- name: Look for running jobs and unfetched checkpoints
  muster.cluster.teardown:
    step: list_runs
  register: __teardown

- name: Remove the cluster
  muster.cluster.teardown:
    step: teardown
  run_once: "{{ __teardown.joined is defined }}"

- name: Refresh the inventory
  ansible.builtin.meta: refresh_inventory

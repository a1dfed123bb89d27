---
- name: The nodes have said what they still hold
  muster.cluster.teardown:
    step: look

- name: The cluster is down
  muster.cluster.teardown:
    step: teardown
  run_once: true

- name: Later plays see that the nodes are gone
  ansible.builtin.meta: refresh_inventory

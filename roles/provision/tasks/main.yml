---
- name: The cluster is up and takes logins
  muster.cluster.provision:
    step: provision
  run_once: true

- name: Later plays see the new nodes
  ansible.builtin.meta: refresh_inventory

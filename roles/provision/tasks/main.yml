---
- name: Start provisioning
  muster.cluster.provision:
    step: join
  register: __provision

- name: Create the nodes and wait for SSH
  muster.cluster.provision:
    step: provision
  run_once: "{{ __provision.joined is defined }}"

- name: Refresh the inventory
  ansible.builtin.meta: refresh_inventory

---
- name: Check the nodes' health
  hosts: "{{ query('muster.cluster.cluster') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Check the nodes' health
      ansible.builtin.import_role:
        name: muster.cluster.health
        rolespec_validate: false # the role checks its variables itself, without a task for each host

---
- name: Clean the nodes
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Clean the nodes
      ansible.builtin.import_role:
        name: muster.cluster.clean
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

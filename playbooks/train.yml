---
- name: Train
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Train
      ansible.builtin.import_role:
        name: muster.cluster.launch
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

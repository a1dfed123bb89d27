---
- name: Show the runs
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Show the runs
      ansible.builtin.import_role:
        name: muster.cluster.status
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

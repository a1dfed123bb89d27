---
- name: Show the output of a run
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Show the output of a run
      ansible.builtin.import_role:
        name: muster.cluster.logs
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

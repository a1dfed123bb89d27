---
- name: Stop a run
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Stop a run
      ansible.builtin.import_role:
        name: muster.cluster.stop
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

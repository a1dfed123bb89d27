---
- name: Fetch files of a run
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Fetch files of a run
      ansible.builtin.import_role:
        name: muster.cluster.fetch
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

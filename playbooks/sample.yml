---
- name: Sample a trained model
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: Sample a trained model
      ansible.builtin.import_role:
        name: muster.cluster.sample
        rolespec_validate: false  # the role checks its variables itself, without one more task for each host

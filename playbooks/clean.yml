---
- name: Clean the nodes
  hosts: "{{ query('muster.cluster.cluster') }}"
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.clean

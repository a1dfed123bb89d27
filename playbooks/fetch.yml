---
- name: Fetch files of a run
  hosts: "{{ query('muster.cluster.cluster') }}"
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.fetch

---
- name: The environment is built
  hosts: cluster
  gather_facts: false
  roles:
    - muster.cluster.venv

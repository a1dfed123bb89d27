---
- name: The RDMA stack is checked
  hosts: cluster
  gather_facts: false
  roles:
    - muster.cluster.ofed

---
- name: Tear the cluster down
  # With --limit, a user would expect the other nodes to stay.
  hosts: >-
    {{ 'localhost,cluster' if ansible_limit is undefined
       else undef('teardown.yml removes the whole cluster. Leave out --limit.') }}
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.teardown

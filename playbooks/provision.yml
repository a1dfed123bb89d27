---
- name: Provision the cluster
  # A --limit that leaves localhost out would skip the play and exit 0.
  hosts: >-
    {{ 'localhost' if ansible_limit is undefined
       else undef('provision.yml works on the whole cluster. Leave out --limit.') }}
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.provision

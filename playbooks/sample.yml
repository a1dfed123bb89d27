---
- name: Sample a trained model
  hosts: "{{ query('muster.cluster.cluster') }}"
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.sample

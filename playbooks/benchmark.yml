---
- name: Benchmark the fabric and the GPUs
  hosts: "{{ query('muster.cluster.cluster') }}"
  gather_facts: false
  strategy: linear
  roles:
    - muster.cluster.benchmark

---
- name: Find or build all_reduce_perf
  muster.cluster.nccl_tests:
    step: build
  register: nccl_tests_result

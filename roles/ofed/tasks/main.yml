---
- name: Install the RDMA packages, if asked to
  muster.cluster.ofed:
    step: install
  become: "{{ ofed_install is defined and ofed_install | bool }}"
  register: __ofed

# Without root, so that the limits are those that a job would get.
- name: Read the RDMA stack
  muster.cluster.ofed:
    step: read

- name: Check the RDMA stack
  muster.cluster.ofed:
    step: judge
  run_once: "{{ __ofed.joined is defined }}"

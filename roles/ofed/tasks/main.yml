---
- name: RDMA packages are installed, if asked for
  muster.cluster.ofed:
    step: install
  become: "{{ ofed_install is defined and ofed_install | bool }}"

# Without root, so that the limits are those that a job would get.
- name: The RDMA stack has been read
  muster.cluster.ofed:
    step: read

- name: The RDMA stack is sound
  muster.cluster.ofed:
    step: judge
  run_once: true # noqa: run-once[task] (nodes are compared with their peers)

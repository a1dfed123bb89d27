---
galaxy_info:
  author: The Muster maintainers
  description: Find nccl-tests on each node, or build it against the job's NCCL.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

---
galaxy_info:
  author: The Muster maintainers
  description: Benchmark the fabric and the GPUs, and find slow nodes and rails.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

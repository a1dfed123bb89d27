---
galaxy_info:
  author: The Muster maintainers
  description: Measure the fabric and the GPUs, and name the node or the rail that is slow.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

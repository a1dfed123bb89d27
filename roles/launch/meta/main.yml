---
galaxy_info:
  author: The Muster maintainers
  description: Check the nodes, set them up, and run one job on all of them.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

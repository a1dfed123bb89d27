---
galaxy_info:
  author: The Muster maintainers
  description: Show the disk use on the nodes, and remove ended runs and unused environments.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

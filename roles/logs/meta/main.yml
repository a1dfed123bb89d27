---
galaxy_info:
  author: The Muster maintainers
  description: Show the output of a run's nodes.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

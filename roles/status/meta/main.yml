---
galaxy_info:
  author: The Muster maintainers
  description: Show the runs on the nodes, and update one run's record.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

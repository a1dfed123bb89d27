---
galaxy_info:
  author: The Muster maintainers
  description: Stop a run on all its nodes, with time to save.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

---
galaxy_info:
  author: The Muster maintainers
  description: Remove or stop the cluster that the inventory names.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

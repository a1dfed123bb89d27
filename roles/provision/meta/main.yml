---
galaxy_info:
  author: The Muster maintainers
  description: Rent or start the cluster that the inventory names, and wait until its nodes accept logins.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

---
galaxy_info:
  author: The Muster maintainers
  description: The variables that all of Muster's roles read.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

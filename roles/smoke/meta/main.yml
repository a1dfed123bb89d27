---
galaxy_info:
  author: The Muster maintainers
  description: Prepare each node for the bundled character model.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

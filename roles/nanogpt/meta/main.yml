---
galaxy_info:
  author: The Muster maintainers
  description: Install nanoGPT, its data and its Python environment on each node.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

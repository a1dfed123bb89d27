---
galaxy_info:
  author: The Muster maintainers
  description: Build the job's Python environment on each node, without root.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

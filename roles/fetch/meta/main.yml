---
galaxy_info:
  author: The Muster maintainers
  description: Download and verify a run's checkpoint or other files.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

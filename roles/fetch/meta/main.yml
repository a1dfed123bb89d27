---
galaxy_info:
  author: The Muster maintainers
  description: Bring a run's checkpoint or other files home, verified.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

---
galaxy_info:
  author: The Muster maintainers
  description: Print text from the checkpoint of a bundled workload.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

---
galaxy_info:
  author: The Muster maintainers
  description: Check the fabric, the GPUs and the hosts, and report the faulty part.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: GenericLinux
dependencies: []

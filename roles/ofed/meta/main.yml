---
galaxy_info:
  author: The Muster maintainers
  description: Check the RDMA stack, and install Debian's or Ubuntu's RDMA packages when asked.
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
    - name: Ubuntu
dependencies: []

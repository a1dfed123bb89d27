---
# The role ofed, on a node that asks for the RDMA packages and on one that does not.
platforms:
  - name: muster-ofed-install
    groups: [cluster]
    image: ${MOLECULE_IMAGE:-docker.io/library/debian:12}
    pre_build_image: true
    extra_opts: [--init]
  - name: muster-ofed-check
    groups: [cluster]
    image: ${MOLECULE_IMAGE:-docker.io/library/debian:12}
    pre_build_image: true
    extra_opts: [--init]
provisioner:
  inventory:
    host_vars:
      muster-ofed-install:
        ofed_install: true
      muster-ofed-check:
        ansible_user: trainer

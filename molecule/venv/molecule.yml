---
# The role venv, for a user without root on a node that has neither pip nor Python's venv module.
platforms:
  - name: muster-venv
    groups: [cluster]
    image: ${MOLECULE_IMAGE:-docker.io/library/debian:12}
    pre_build_image: true
    extra_opts: [--init]
provisioner:
  inventory:
    group_vars:
      cluster:
        ansible_user: trainer
        muster_home: ~/elsewhere
        venv_packages: [tabulate==0.9.0]

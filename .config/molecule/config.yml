---
# What all scenarios share. Molecule merges each molecule/*/molecule.yml over this.
prerun: false # it would install a copy of the collection, and the checkout is one already
driver:
  name: podman
provisioner:
  name: ansible
  env:
    ANSIBLE_COLLECTIONS_PATH: ${MOLECULE_PROJECT_DIRECTORY}/collections
  config_options:
    defaults:
      callback_result_format: yaml
      interpreter_python: auto_silent
  playbooks:
    prepare: ../shared/prepare.yml
verifier:
  name: testinfra
scenario:
  test_sequence:
    - destroy
    - create
    - prepare
    - converge
    - idempotence
    - verify
    - destroy

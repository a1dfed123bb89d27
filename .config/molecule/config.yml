---
# What all scenarios share. Molecule merges each molecule/*/molecule.yml over this.
prerun: false # it would install a copy of the collection, and the checkout is one already
driver:
  name: podman
platforms:
  - name: muster-0
    groups: [cluster]
  - name: muster-1
    groups: [cluster]
provisioner:
  name: ansible
  env:
    ANSIBLE_COLLECTIONS_PATH: ${MOLECULE_PROJECT_DIRECTORY}/collections
  config_options:
    defaults:
      callback_result_format: yaml
  inventory:
    group_vars:
      all:
        stand_ins: ${MOLECULE_EPHEMERAL_DIRECTORY}/stand-ins
      cluster:
        ansible_python_interpreter: /usr/bin/python3
        muster_output: ${MOLECULE_EPHEMERAL_DIRECTORY}/runs
        nanogpt_repo: "{{ stand_ins }}/repo"
        nanogpt_data: "{{ stand_ins }}/text.txt"
  playbooks:
    create: ../shared/create.yml
    destroy: ../shared/destroy.yml
verifier:
  name: testinfra
scenario:
  test_sequence: [create, converge, idempotence, verify, destroy]

---
# The roles that prepare and check a node. muster-0 is root's, and muster-1 that of a user without root, pip or venv.
provisioner:
  inventory:
    host_vars:
      muster-0:
        ofed_install: true
      muster-1:
        ansible_user: trainer
        venv_packages: [tabulate==0.9.0]

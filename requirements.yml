---
# Muster runs on ansible.builtin alone. This collection is for the molecule scenarios, and the `ansible` package
# that `make test` installs already has it.
collections:
  - name: containers.podman
    version: ">=1.18.0"

---
# An execution environment for AWX and ansible-navigator. See docs/install.md.
version: 3
images:
  base_image:
    name: quay.io/centos/centos:stream9
dependencies:
  python_interpreter:
    package_system: python3.12
    python_path: /usr/bin/python3.12
  ansible_core:
    package_pip: ansible-core>=2.19
  ansible_runner:
    package_pip: ansible-runner
  python:
    - cryptography<50
  system: bindep.txt
  galaxy:
    collections:
      - name: dist/muster-cluster-0.1.0.tar.gz
        type: file
additional_build_files:
  - src: dist/muster-cluster-0.1.0.tar.gz
    dest: dist

---
- name: Containers are like new cloud nodes
  hosts: all
  gather_facts: false
  vars:
    ansible_user: root
  tasks:
    - name: Python, sudo and a user without root are there
      ansible.builtin.raw: >-
        command -v python3 || { apt-get update && apt-get install -y ca-certificates procps python3 python3-apt sudo; }
        && useradd --create-home --skel /dev/null trainer
      args:
        executable: /bin/sh # the podman connection uses no shell of its own
      changed_when: true

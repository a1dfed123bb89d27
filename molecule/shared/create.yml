---
# The driver's own playbook takes several times as long, and would need a second one to prepare the containers.
- name: Containers are like new cloud nodes
  hosts: localhost
  gather_facts: false
  vars:
    image: "{{ lookup('env', 'MOLECULE_IMAGE') or 'debian:12' }}"
    names: "{{ molecule_yml.platforms | map(attribute='name') }}"
    python: >-
      env PYTHONPATH={{ playbook_dir | quote }}/../../tests:{{ playbook_dir | quote }}/../../collections
      {{ ansible_playbook_python | quote }}
  tasks:
    - name: The stand-ins are written
      ansible.builtin.command: "{{ python }} stand_ins.py {{ stand_ins | quote }}"
      changed_when: true

    # On the host's network, containers reach each other and a package index, with or without root.
    - name: The containers run
      ansible.builtin.command: >-
        podman run --detach --replace --init --network=host --name={{ item }} --hostname={{ item }}
        --volume={{ stand_ins | quote }}:/opt/stand-ins:ro,z {{ image | quote }} sleep infinity
      loop: "{{ names }}"
      changed_when: true

    - name: Python, sudo and a user without root are there
      ansible.builtin.command:
        argv:
          - podman
          - exec
          - "{{ item }}"
          - sh
          - -c
          - >-
            command -v python3 || { apt-get update && apt-get install -y ca-certificates procps python3 python3-apt sudo; }
            && useradd --create-home --skel /dev/null trainer
      loop: "{{ names }}"
      changed_when: true

    - name: The provider's stand-in answers, and is in the inventory
      ansible.builtin.command: "{{ python }} provider.py {{ molecule_ephemeral_directory | quote }} {{ names | join(' ') }}"
      when: lookup('env', 'ECI_API_TOKEN') | length > 0
      changed_when: true

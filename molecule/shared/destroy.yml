---
- name: The containers are gone
  hosts: localhost
  gather_facts: false
  tasks:
    - name: The containers are gone
      ansible.builtin.command: podman rm --force --ignore {{ molecule_yml.platforms | map(attribute='name') | join(' ') }}
      changed_when: true

    - name: The scenario's files are gone
      ansible.builtin.file:
        path: "{{ molecule_ephemeral_directory }}/{{ item }}"
        state: absent
      loop: [runs, screen.log, stand-ins, inventory/muster.yml]

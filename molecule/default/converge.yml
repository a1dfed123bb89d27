---
- name: The nodes are checked
  hosts: cluster
  gather_facts: false
  roles:
    - muster.cluster.ofed
    - role: muster.cluster.health
      tags: molecule-idempotence-notest # each run writes a new report

- name: A node has GPUs and a build of nccl-tests
  hosts: muster-1
  gather_facts: false
  tags: molecule-idempotence-notest
  tasks:
    - name: The stand-ins are on the PATH
      ansible.builtin.raw: ln -sf /opt/stand-ins/nvidia-smi /opt/stand-ins/all_reduce_perf /usr/local/bin
      vars:
        ansible_user: root
      changed_when: true

- name: The node is ready for jobs
  hosts: muster-1
  gather_facts: false
  roles:
    - muster.cluster.venv
    - muster.cluster.smoke
    - muster.cluster.nanogpt
    - muster.cluster.nccl_tests
    - role: muster.cluster.benchmark
      benchmark_tests: [nccl_tests]
      tags: molecule-idempotence-notest
  post_tasks:
    - name: The build that was there is the one to use
      ansible.builtin.assert:
        that: nccl_tests_result.program == '/usr/local/bin/all_reduce_perf'

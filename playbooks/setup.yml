---
- name: Prepare the nodes for a job, and start nothing
  hosts: "{{ query('muster.cluster.cluster', 'jobs') }}"
  gather_facts: false
  strategy: linear
  tasks:
    - name: The settings are valid
      muster.cluster.node_setup:
        step: plan_job
      run_once: true

    - name: The nodes have what the job needs
      muster.cluster.node_setup:
        step: build

    - name: The job can start
      muster.cluster.node_setup:
        step: report
      run_once: true

---
- name: The job runs on all nodes or on none
  any_errors_fatal: true
  block:
    - name: The job's files are found
      muster.cluster.launch:
        step: request
      run_once: true

    - name: The nodes are probed
      muster.cluster.launch:
        step: survey

    - name: The nodes are fit and have their ranks
      muster.cluster.launch:
        step: plan
      run_once: true
      register: __launch_plan

    - name: The nodes are set up
      muster.cluster.launch:
        step: setup

    - name: The nodes have their orders
      muster.cluster.launch:
        step: start

    - name: The job runs
      muster.cluster.launch:
        step: follow
      run_once: true
      delegate_to: "{{ __launch_plan.node_0 }}"

    - name: The logs are here
      muster.cluster.launch:
        step: collect

    - name: The run is recorded
      muster.cluster.launch:
        step: record
      run_once: true

---
- name: Run the job on all nodes or on none
  any_errors_fatal: true
  block:
    - name: Probe the nodes
      muster.cluster.launch:
        step: probe
      register: __launch

    - name: Check and rank the nodes
      muster.cluster.launch:
        step: plan
      run_once: "{{ __launch.joined is defined }}"

    - name: Set up the nodes
      muster.cluster.launch:
        step: setup

    - name: Start the supervisors
      muster.cluster.launch:
        step: start
      register: __launch_start

    - name: Follow the job
      muster.cluster.launch:
        step: follow
      run_once: "{{ __launch.joined is defined }}"
      delegate_to: "{{ __launch_start.node_0 | default(inventory_hostname) }}"

    - name: Collect the logs
      muster.cluster.launch:
        step: collect

    - name: Record the run
      muster.cluster.launch:
        step: record
      run_once: "{{ __launch.joined is defined }}"

  always:
    - name: Set launch_result
      ansible.builtin.set_fact:
        launch_result: >-
          {{ lookup('ansible.builtin.file', __launch.result_file) | from_json if __launch.result_file is defined
             else {'name': '', 'state': 'not_started'} }}
      run_once: "{{ __launch.joined is defined }}"

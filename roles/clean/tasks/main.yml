---
- name: The nodes have listed their runs
  muster.cluster.clean:
    step: list

- name: The ended runs are known
  muster.cluster.clean:
    step: choose
  run_once: true

- name: The disk use is measured
  muster.cluster.clean:
    step: measure

- name: The removal is agreed
  muster.cluster.clean:
    step: ask
  run_once: true

- name: Ended runs and unused environments are gone
  muster.cluster.clean:
    step: remove

- name: The removal is done
  muster.cluster.clean:
    step: report
  run_once: true

---
argument_specs:
  main:
    short_description: Remove or stop the cluster that the inventory names
    description: Run it on C(localhost) and the group C(cluster), so that it can warn of what the nodes still hold.
    options:
      teardown_timeout:
        description: Seconds for each wait.
        type: int
        default: 900
      teardown_confirm:
        description: Go ahead without asking.
        type: bool
        default: false

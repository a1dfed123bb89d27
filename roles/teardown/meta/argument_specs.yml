---
argument_specs:
  main:
    short_description: Remove or stop the cluster that the inventory names
    description: Run it on C(localhost) and the group C(cluster), so that it can warn about runs that are still on the nodes.
    options:
      teardown_timeout:
        description: The time-out in seconds for each wait on the provider.
        type: int
        default: 900
      teardown_confirm:
        description: Skip the confirmation prompt.
        type: bool
        default: false

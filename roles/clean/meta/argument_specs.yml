---
argument_specs:
  main:
    short_description: Show the disk use on the nodes, and remove ended runs and unused environments
    options:
      launch_name:
        description: Remove only this run. By default, all that have ended, and what they alone used.
        type: str
      clean_confirm:
        description: Go ahead without asking.
        type: bool
        default: false

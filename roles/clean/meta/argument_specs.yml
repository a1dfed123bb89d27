---
argument_specs:
  main:
    short_description: Show the disk use on the nodes, and remove ended runs and unused environments
    options:
      launch_name:
        description: Remove only this run. By default, all ended runs, and the files that only they used.
        type: str
      clean_confirm:
        description: Skip the confirmation prompt.
        type: bool
        default: false

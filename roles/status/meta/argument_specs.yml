---
argument_specs:
  main:
    short_description: Show the runs on the nodes, and update one run's record
    options:
      launch_name:
        description: The run to show in full. By default, the latest.
        type: str

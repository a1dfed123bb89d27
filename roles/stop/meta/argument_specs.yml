---
argument_specs:
  main:
    short_description: Stop a run on all its nodes, with time to save
    options:
      launch_name:
        description: The run to stop. It may be left out when only one is live.
        type: str

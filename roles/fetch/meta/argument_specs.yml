---
argument_specs:
  main:
    short_description: Download and verify a run's checkpoint or other files
    options:
      launch_name:
        description: The run to fetch from. By default, the latest.
        type: str
      fetch_paths:
        description: Files, folders or patterns such as C(*.json), relative to the working folder. By default, the checkpoint folder.
        type: list
        elements: str
      fetch_latest:
        description: Download only the newest complete save, not the entire checkpoint folder.
        type: bool
        default: false

---
argument_specs:
  main:
    short_description: Bring a run's checkpoint or other files home, verified
    options:
      launch_name:
        description: The run to fetch from. By default, the latest.
        type: str
      fetch_paths:
        description: Files, folders or patterns such as C(*.json), relative to the working folder. By default, the checkpoint folder.
        type: list
        elements: str
      fetch_latest:
        description: Bring only the newest whole save, not the whole checkpoint folder.
        type: bool
        default: false

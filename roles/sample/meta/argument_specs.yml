---
argument_specs:
  main:
    short_description: Print text from the checkpoint of a bundled workload
    options:
      launch_name:
        description: The run to sample. By default, the latest of a bundled workload.
        type: str
      sample_prompt:
        description: The text that the model continues.
        type: str
      sample_length:
        description: How many characters to print.
        type: int
        default: 300

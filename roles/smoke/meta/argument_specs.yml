---
argument_specs:
  main:
    short_description: Prepare each node for the bundled character model
    description: The model's code and text come with Muster, so only torch is downloaded.
    options:
      smoke_steps:
        description: The step at which training ends.
        type: int
        default: 600
      smoke_save_every:
        description: Steps between checkpoints. The last step is always saved.
        type: int
        default: 300

---
argument_specs:
  main:
    short_description: Install nanoGPT, its data and its Python environment on each node
    description: A path is looked for on the controller first. An absolute path that is not there refers to the nodes.
    options:
      nanogpt_repo:
        description: A git repository, as a URL or a path. By default C(https://github.com/karpathy/nanoGPT).
        type: str
      nanogpt_ref:
        description: A commit, tag or branch. By default the pinned commit, or C(HEAD) of your O(nanogpt_repo).
        type: str
      nanogpt_src:
        description: A controller folder to use in place of a repository, except what C(.gitignore) excludes.
        type: str
      nanogpt_data:
        description: The UTF-8 text to train on, as a URL or a path. By default Tiny Shakespeare is downloaded.
        type: str
      nanogpt_data_sha256:
        description: The checksum that O(nanogpt_data) must have. The default text is always checked.
        type: str
      nanogpt_args:
        description: "Values for nanoGPT's settings, such as C({max_iters: 2000, dropout: 0.1}). They override Muster's own."
        type: dict
        default: {}

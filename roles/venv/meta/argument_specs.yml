---
argument_specs:
  main:
    short_description: Build the job's Python environment on each node, without root
    description: Each set of requirements gets an environment of its own, which never changes once it is ready.
    options:
      venv_packages:
        description: >-
          A list of requirements as pip takes them; C([]) gives an empty environment. Without this, O(venv_project) and
          O(venv_requirements), the workload's packages are used, or torch and numpy for your own job.
        type: raw
      venv_requirements:
        description: A requirements file or a C(pyproject.toml) on the controller. O(venv_packages) adds to it.
        type: str
      venv_project:
        description: >-
          A folder on the controller with C(pyproject.toml). With a C(uv.lock), exactly its versions are installed. The
          project's code is imported from the working folder, and the folder is the default of C(launch_src).
        type: str
      venv_extras:
        description: The extras of O(venv_project) to install.
        type: list
        elements: str
      venv_groups:
        description: The dependency groups of O(venv_project) to install. By default, those that C(uv sync) installs.
        type: list
        elements: str
      venv_no_build_isolation:
        description: Packages that are built last, against the environment's torch, such as C(flash-attn).
        type: list
        elements: str
      venv_python:
        description: >-
          A version such as C("3.12"), a range such as C(">=3.11"), or the absolute path of an interpreter on the
          nodes. uv downloads a version that a node lacks. By default the node's own Python is used.
        type: raw
      venv_torch_backend:
        description: >-
          Take torch from PyTorch's own index, for this backend, such as C(cu126), C(rocm7.2) or C(cpu). By default a
          node does so only where PyPI's build cannot run on its GPUs.
        type: str
      venv_controller_index:
        description: Pass the controller's pip and uv index settings on to the nodes.
        type: bool
        default: true
      venv_check_cuda:
        description: On a node with GPUs, refuse a new environment whose torch cannot use them.
        type: bool
        default: true

---
argument_specs:
  main:
    short_description: Build the job's Python environment on each node, without root
    description: Each set of requirements gets an environment of its own, which never changes once it is ready.
    options:
      venv_packages:
        description: >-
          A list of requirements as pip takes them; C([]) gives an empty environment. When neither this nor
          O(venv_requirements) is set, the workload's packages are used, or torch and numpy for your own job.
        type: raw
      venv_requirements:
        description: A requirements file or a C(pyproject.toml) on the controller. O(venv_packages) adds to it.
        type: str
      venv_python:
        description: >-
          A version such as C("3.12"), a range such as C(">=3.11"), or the absolute path of an interpreter on the
          nodes. uv downloads a version that a node lacks. By default the node's own Python is used.
        type: raw
      venv_torch_backend:
        description: Take torch from PyTorch's own index, for this backend, such as C(cu126) or C(cpu).
        type: str
      venv_controller_index:
        description: Pass the controller's pip and uv index settings on to the nodes.
        type: bool
        default: true
      venv_check_cuda:
        description: On a node with GPUs, refuse a new environment whose torch cannot use them.
        type: bool
        default: true

---
argument_specs:
  main:
    short_description: Find nccl-tests on each node, or build it against the job's NCCL
    description:
      - A build with MPI that is on the C(PATH) or in a usual place is used as it is.
      - Otherwise C(all_reduce_perf) is built inside C(muster_home), without root. That needs nvcc, Open MPI with its
        headers, git, make and g++.
      - The job's environment is set up first, since its torch provides NCCL.
      - The program's path is returned in C(nccl_tests_result.program).
      - Every variable may differ by host.
    options:
      nccl_tests_path:
        description: An C(all_reduce_perf) on the nodes, or its folder, to use in place of any other.
        type: str
      nccl_tests_repo:
        description: The git repository, as a URL or as an absolute path on the nodes.
        type: str
        default: https://github.com/NVIDIA/nccl-tests
      nccl_tests_ref:
        description: A tag, a branch or a full commit id. The default is the release 2.19.6.
        type: str
        default: a0b82b2260cf5152b9f8c061bbf7eaf0ba096432
      nccl_tests_arch:
        description: The compute capability to build for, such as C(90), or a list. By default that of the node's GPUs.
        type: raw
      nccl_tests_cuda_home:
        description: The folder with C(bin/nvcc). By default C(/usr/local/cuda), or that of the nvcc on the C(PATH).
        type: str
      nccl_tests_mpi_home:
        description: The folder of Open MPI or of HPC-X. By default the C(PATH) and the usual places are searched.
        type: str

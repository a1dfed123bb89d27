---
argument_specs:
  main:
    short_description: Measure the fabric and the GPUs, and name the node or the rail that is slow
    description:
      - Tests nodes alone and in pairs, tests the suspects again with sound partners, then all sound nodes together.
      - The variables of the roles C(venv) and C(nccl_tests), and C(launch_venv), apply too.
    options:
      benchmark_tests:
        description: The tests to run. Each is left out on nodes without the hardware for it.
        type: list
        elements: str
        choices: [perftest, nccl_tests, torch]
        default: [perftest, nccl_tests, torch]
      benchmark_allow_busy:
        description: Go ahead although a job is live, or a process holds a GPU.
        type: bool
        default: false
      benchmark_thresholds:
        description: What a result must reach. A share of 0 switches its comparison off.
        type: dict
        default: {}
        options:
          link:
            description: The share of the link's rate, for C(ib_write_bw).
            type: float
            default: 0.9
          published:
            description: The share of the figure that is expected of these GPUs and rails, for an all-reduce.
            type: float
            default: 0.85
          peers:
            description: The share of what good peers reach.
            type: float
            default: 0.8
          cpu_peers:
            description: The same for an all-reduce on CPUs, which varies more.
            type: float
            default: 0.5
          latency_us:
            description: The microseconds above which C(ib_write_lat) may give a warning.
            type: float
            default: 4.2
      benchmark_max_size:
        description: >-
          The largest message of an all-reduce, such as C(512M), rounded down to a power of two. By default C(4G) on
          GPUs, C(256M) between GPU nodes without RDMA, and C(16M) on CPUs.
        type: bytes
      benchmark_timeout:
        description: The seconds that one program may take.
        type: float
        default: 300
      benchmark_env:
        description: Variables for the programs, such as your job's NCCL settings. They win over ours.
        type: dict
        default: {}
      benchmark_bw_args:
        description: More arguments for C(ib_write_bw), as a list or a string. They win over ours.
        type: raw
        default: []
      benchmark_lat_args:
        description: The same for C(ib_write_lat).
        type: raw
        default: []

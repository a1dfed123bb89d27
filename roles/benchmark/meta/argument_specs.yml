---
argument_specs:
  main:
    short_description: Benchmark the fabric and the GPUs, and find slow nodes and rails
    description:
      - Tests nodes alone and in pairs, retests suspect nodes with healthy partners, then tests all healthy nodes together.
      - The variables of the roles C(venv) and C(nccl_tests), C(launch_venv) and C(muster_env) apply too.
      - C(benchmark_tests), C(benchmark_thresholds), C(benchmark_max_size) and C(benchmark_burn_seconds) must be the
        same on all hosts. The others may differ by host.
    options:
      benchmark_tests:
        description: >-
          The tests to run. Each is skipped on nodes without the hardware for it. C(burn) loads every GPU, and checks its
          speed and its results.
        type: list
        elements: str
        choices: [perftest, nccl_tests, torch, burn]
        default: [perftest, nccl_tests, torch]
      benchmark_burn_seconds:
        description: How long the burn-in loads the GPUs.
        type: float
        default: 300
      benchmark_allow_busy:
        description: Run even if a job is running or a process holds a GPU.
        type: bool
        default: false
      benchmark_thresholds:
        description: What a result must reach. A fraction of 0 disables that comparison.
        type: dict
        default: {}
        options:
          link:
            description: The fraction of the link's rate, for C(ib_write_bw).
            type: float
            default: 0.9
          published:
            description: The fraction of the figure that is expected of these GPUs and rails, for an all-reduce or the burn-in.
            type: float
            default: 0.85
          peers:
            description: The fraction of what healthy peers reach.
            type: float
            default: 0.8
          cpu_peers:
            description: The same on CPUs, whose results vary more.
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
        description: The time-out for one program, in seconds. The burn-in gets C(benchmark_burn_seconds) more.
        type: float
        default: 300
      benchmark_env:
        description: Environment variables for the programs, such as your job's NCCL settings. They override Muster's own.
        type: dict
        default: {}
      benchmark_bw_args:
        description: More arguments for C(ib_write_bw), as a list or a string. They override Muster's own.
        type: raw
        default: []
      benchmark_lat_args:
        description: The same for C(ib_write_lat).
        type: raw
        default: []

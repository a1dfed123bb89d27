---
argument_specs:
  main:
    short_description: Check the fabric, the GPUs and the hosts, and report the faulty part
    description:
      - Reads each node in one call and compares it with its peers. It needs no root and changes nothing on the nodes.
      - The report goes to C(health) inside C(muster_output). Any C(fail) fails the play.
      - C(docs/health.md) lists the checks.
    options:
      health_checks:
        description: The checks to run, by name or by a pattern such as V(ib_*). By default, all.
        type: list
        elements: str
        default: []
      health_skip:
        description: The checks to skip, by name or pattern.
        type: list
        elements: str
        default: []
      health_expect:
        description: What a node must have, by check. Each replaces the comparison with peers.
        type: dict
        default: {}
        options:
          ib_device_count:
            description: The minimum number of ports on the compute fabric.
            type: int
          ib_link_rate:
            description: The minimum rate of each, in Gb/s.
            type: float
          ib_firmware:
            description: The adapters' firmware, or its first parts, such as V("28.41").
            type: raw
          ipoib_mtu:
            description: The MTU of each IPoIB interface that has an address.
            type: int
          gpu_count:
            description: The minimum number of GPUs.
            type: int
          gpu_driver_version:
            description: The NVIDIA driver, or its first parts, such as V("580").
            type: raw
          gpu_nvlink:
            description: The minimum number of NVLinks that are up on each GPU.
            type: int
      health_thresholds:
        description: Limits, by check.
        type: dict
        default: {}
        options:
          ib_link_flaps:
            description: How often a link may go down between two reports.
            type: int
            default: 0
          ib_error_counters:
            description: 'The growth that is allowed in an hour, by counter, such as C({symbol_error: 500}).'
            type: dict
          gpu_ecc:
            description: The corrected memory errors that a GPU may have.
            type: int
            default: 20000000
          gpu_xid:
            description: The age in seconds after which an Xid is less severe.
            type: float
            default: 86400
          memlock_limit:
            description: The minimum limit on locked memory, in GiB. By default, as for a launch.
            type: float
          open_files_limit:
            description: The minimum limit on open files. By default, as for a launch.
            type: int
          shm_size:
            description: The minimum size of C(/dev/shm), in GiB. By default, as for a launch.
            type: float
          disk_space:
            description: The minimum free space for C(muster_home) and C(muster_scratch), in GiB.
            type: float
            default: 10
          clock_skew:
            description: The seconds by which a clock may differ from its peers'.
            type: float
            default: 5
      health_xids:
        description: >-
          Classes for Xids by number, overriding the built-in table. Each is V(replace), V(reboot), V(reset),
          V(watch) or V(ignore).
        type: dict
        default: {}
      health_second_call:
        description: >-
          Where the inventory does not give each node's C(fabric_address), call the nodes a second time to see that
          they reach their neighbours. Give it with C(-e) or in the play, not in the inventory.
        type: bool
        default: false
      health_timeout:
        description: Seconds to wait for each program on a node. A node has five times as long in all, plus 30.
        type: float
        default: 20

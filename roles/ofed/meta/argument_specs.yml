---
argument_specs:
  main:
    short_description: Check the RDMA stack
    description:
      - Checks the verbs library, the devices, the state and rate of their ports, and the limit on locked memory.
      - A fault fails the play where the node has both GPUs and RDMA devices, and is a warning elsewhere.
      - Nothing changes unless O(ofed_install) is set.
    options:
      ofed_install:
        description: >-
          Install O(ofed_packages) first, as root. For Debian and Ubuntu. A node that has MLNX_OFED or DOCA is left
          as it is, since the distribution's packages would conflict with those.
        type: bool
        default: false
      ofed_packages:
        description: The packages that O(ofed_install) installs.
        type: list
        elements: str
        default:
          - rdma-core
          - libibverbs1
          - ibverbs-providers
          - ibverbs-utils
          - infiniband-diags
          - perftest

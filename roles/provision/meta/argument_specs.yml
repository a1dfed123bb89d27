---
argument_specs:
  main:
    short_description: Rent or start the cluster that the inventory names, and wait until its nodes accept logins
    description:
      - Run it on C(localhost). It also reads the variables of the group C(cluster).
      - It adds what is missing and never removes a node. A variable that the provider cannot honour is refused.
    options:
      provision_nodes:
        description: The minimum number of nodes in the cluster.
        type: int
        default: 2
      provision_type:
        description: >-
          An SF Compute SKU, by id or name, or a Crusoe or Elice instance type. By default that of the cluster's nodes,
          or the only one with InfiniBand.
        type: str
      provision_duration:
        description: For SF Compute, the seconds from now for which the nodes are paid.
        type: int
        default: 14400
      provision_max_price:
        description: Dollars per node-hour, fees included. SF Compute needs it for a purchase, and the others refuse it.
        type: float
      provision_location:
        description: For Crusoe, such as V(us-east1-a). By default the one with the most capacity for the type.
        type: str
      provision_image:
        description: The image for new nodes. By default the provider's Ubuntu image with NVIDIA's drivers.
        type: str
      provision_disk_size:
        description: For Elice, the size in GiB of each new VM's disk.
        type: int
        default: 200
      provision_check_capacity:
        description: >-
          For Crusoe, refuse a request that the listed capacity or the quota does not cover. Turn it off for a
          reservation that is not listed.
        type: bool
        default: true
      provision_ssh_keys:
        description: Files of public keys for new nodes. By default those that C(ssh-keygen) puts in C(~/.ssh).
        type: list
        elements: str
      provision_fleet:
        description: For Crusoe, a dstack fleet file that gives the count, the type and the location.
        type: str
      provision_timeout:
        description: The time-out in seconds for each wait, such as for an order, the machines or SSH.
        type: int
        default: 1800
      provision_confirm:
        description: Skip the confirmation prompt.
        type: bool
        default: false

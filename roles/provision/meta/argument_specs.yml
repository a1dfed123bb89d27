---
argument_specs:
  main:
    short_description: Rent or start the cluster that the inventory names, and wait until its nodes take logins
    description:
      - Run it on C(localhost). It also reads the variables of the group C(cluster).
      - It adds what is missing and never removes a node. A variable that the provider cannot honour is refused.
    options:
      provision_nodes:
        description: How many nodes the cluster has at least.
        type: int
        default: 2
      provision_type:
        description: >-
          An SF Compute SKU, by id or name, or a Crusoe VM type. By default that of the cluster's nodes, or the only
          one with InfiniBand.
        type: str
      provision_duration:
        description: For SF Compute, the seconds from now for which the nodes are paid.
        type: int
        default: 14400
      provision_max_price:
        description: Dollars per node-hour, fees included. SF Compute needs it for a purchase, and the others refuse it.
        type: float
      provision_location:
        description: For Crusoe, such as V(us-east1-a). By default the one with the most room for the type.
        type: str
      provision_image:
        description: By default the provider's Ubuntu image with NVIDIA's drivers.
        type: str
      provision_ssh_keys:
        description: Files of public keys for new nodes. By default those that C(ssh-keygen) puts in C(~/.ssh).
        type: list
        elements: str
      provision_fleet:
        description: For Crusoe, a dstack fleet file that gives the count, the type and the location.
        type: str
      provision_timeout:
        description: Seconds for each wait, as for an order, for the machines and for SSH.
        type: int
        default: 1800
      provision_confirm:
        description: Go ahead without asking.
        type: bool
        default: false

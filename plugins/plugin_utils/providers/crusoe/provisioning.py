"""Plan a Crusoe cluster: create the partition, start its stopped VMs and create the missing ones.

Crusoe has no idempotency keys, and does not promise that names are unique. So each creation is preceded by a new look
at what exists, and followed by a search for duplicates.
"""

import contextlib

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed, natural_key
from ...ansible_ext.front_end import command_name
from ..base import Resource, new_names
from ..keys import public_keys, startup_script
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import Waiter, by_state
from .api import STOPPED, VmState, describe_failures, state_of
from .cluster import CrusoeCluster, labels, names_and_states
from .instance_types import check_quota, choose_network, choose_type, default_image

CHANGED = "Someone else has changed this cluster since the plan was made. Run this again to see what it still lacks."


def plan_provision(cluster: CrusoeCluster, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
    project = cluster.project
    if cluster.partitions:
        _wait_for_others(cluster, waiter, {})
    members, existing = cluster.members, cluster.partition
    present = [vm["name"] for vm in members]
    if len(set(present)) < len(present):
        twins = [vm for vm in members if present.count(vm["name"]) > 1]
        raise MusterError(
            f"These VMs share a name, and each is billed: {names_and_states(twins)}. Delete or rename the extra ones "
            "in Crusoe's console, or tear the cluster down."
        )
    names = new_names(cluster.name, present, request.nodes)
    if taken := [vm["name"] for vm in cluster.vms if vm["name"] in names]:
        raise MusterError(f"The project has {listed(taken)} outside this cluster. Choose another `partition`.")
    stopped = [vm for vm in members if state_of(vm) in STOPPED]
    vm_type = choose_type(project, request, members)
    network = choose_network(project, request, vm_type, existing, len(names) + len(stopped))
    if names and request.check_capacity:
        check_quota(project, vm_type, len(names))

    plan = ProvisionPlan(
        nodes=sorted(present + names, key=natural_key), lock_name=f"crusoe {project.id} {cluster.name}"
    )
    plan.notes.append(
        f"Crusoe's API gives no price. The project {project.name} is billed for {len(plan.nodes)} x {vm_type} in "
        f"{network['location']} until {command_name('teardown')} deletes them."
    )
    partition = dict(existing or {})
    if not existing:
        plan.add(
            f"Create the InfiniBand partition {cluster.name} on {network['name']}",
            lambda: partition.update(_create_partition(cluster, network)),
        )
    if stopped:
        starting = [vm["name"] for vm in stopped]
        plan.add(f"Start {listed(starting)}", lambda: _start(cluster, starting, waiter))
    if names:
        login, keys = str(request.login), public_keys(request.key_files, project.public_key_file)
        template = {
            "type": vm_type,
            "location": network["location"],
            "image": request.image or default_image(vm_type),
            "ssh_public_key": keys[0],  # Crusoe accepts one key, for the default user only
            "startup_script": startup_script(login, keys),
        }

        def create() -> None:
            body = {**template, "host_channel_adapters": [{"transport_partition_id": partition["id"]}]}
            _create_vms(cluster, names, body, plan.nodes, waiter)

        plan.add(f"Create {listed(names)} from {template['image']}, with your public keys for {login}", create)
    return plan


def _wait_for_others(cluster: CrusoeCluster, waiter: Waiter, own: dict[str, Resource]) -> None:
    """Read the VMs once no other run is creating or deleting one. The list also has other users' operations."""
    own_ids = {operation["operation_id"] for operation in own.values()}

    def pending() -> str:
        others = [item for item in cluster.read_with_operations() if item["operation_id"] not in own_ids]
        deleting = [vm for vm in cluster.members if state_of(vm) == VmState.DELETING]
        return by_state({item["operation_id"]: item["state"] for item in others}) or names_and_states(deleting)

    waiter.until("earlier operations", pending)


def _create_partition(cluster: CrusoeCluster, network: Resource) -> Resource:
    if not (created := cluster.create_partition(network)):
        raise MusterError(CHANGED)
    return created


def _start(cluster: CrusoeCluster, names: list[str], waiter: Waiter) -> None:
    _wait_for_others(cluster, waiter, {})
    operations = {}
    for vm in cluster.members:
        if vm["name"] in names and state_of(vm) in STOPPED:
            waiter.end_if_orphaned()
            if operation := cluster.project.change_vm("PATCH", vm["id"], {"action": "START"}):
                operations[vm["name"]] = operation
    if failed := cluster.project.wait_for_operations(operations, "the VMs to be started", waiter):
        raise MusterError(describe_failures(failed, "started"))


def _create_vms(cluster: CrusoeCluster, names: list[str], body: Resource, planned: list[str], waiter: Waiter) -> None:
    project, operations, problem = cluster.project, dict[str, Resource](), ""
    try:
        for name in names:
            _wait_for_others(cluster, waiter, operations)
            if any(vm["name"] not in planned or vm["type"] != body["type"] for vm in cluster.members):
                raise MusterError(CHANGED)
            if all(vm["name"] != name for vm in cluster.members):
                waiter.end_if_orphaned()
                if operation := project.change_vm("POST", None, {"name": name, **body}):
                    operations[name] = operation
    except MusterError as error:
        problem = str(error)
    # Even after an error, see what was made: it is billed.
    if failed := project.wait_for_operations(operations, "the VMs to be created", waiter):
        problem = f"{describe_failures(failed, 'created')} {problem}".strip()
    if operations:
        _wait_for_others(cluster, waiter, {})
        _delete_duplicates(cluster, list(operations), waiter)
    if problem:
        billed = (
            f" Billed until you finish or tear down: {names_and_states(cluster.members)}." if cluster.members else ""
        )
        raise MusterError(problem + billed)
    if any(vm["name"] in names and state_of(vm) in STOPPED for vm in cluster.members):
        _start(cluster, names, waiter)  # Crusoe's CLI manual says that a new VM has to be started


def _delete_duplicates(cluster: CrusoeCluster, names: list[str], waiter: Waiter) -> None:
    """Of the VMs that two runs have just created with one name, keep the oldest. Both runs choose the same one."""
    new = sorted(
        (vm for vm in cluster.members if vm["name"] in names), key=lambda vm: (vm.get("created_at") or "", vm["id"])
    )
    oldest = {vm["name"]: vm for vm in reversed(new)}
    if not (extra := [vm for vm in new if vm is not oldest[vm["name"]]]):
        return
    for vm in extra:
        waiter.say(
            f"  Another run created {vm['name']} at the same time. Deleting {labels(new)[vm['id']]}, the newer one."
        )
        with contextlib.suppress(MusterError):  # the other run may be deleting it
            cluster.project.change_vm("DELETE", vm["id"])
    _wait_for_others(cluster, waiter, {})
    if left := [vm["id"] for vm in cluster.members if vm["id"] in labels(extra)]:
        raise MusterError(
            f"The duplicates {listed(left)} could not be deleted, and are billed. Delete them in Crusoe's console."
        )

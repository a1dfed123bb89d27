"""One interface to each cloud provider and its stand-in API, so that the same test runs on all without a playbook."""

import copy
import os
import time
from dataclasses import replace

import pytest
from ansible import constants
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.providers import http
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.registry import PROVIDERS
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.waiting import Waiter
from ansible_collections.muster.cluster.plugins.plugin_utils.provisioning import flow
from ansible_collections.muster.cluster.plugins.plugin_utils.provisioning.options import read_request

from . import crusoe, dstack, elice, sfcompute

PUBLIC_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "k" * 43
NAMES = ["training-0", "training-1"]
TWENTY_PAST = 1_767_324_000


class Clock:
    """Time passes only in `sleep`."""

    def __init__(self):
        self.now = TWENTY_PAST

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def fake_clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "sleep", clock.sleep)
    for name in ("time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock


@pytest.fixture
def empty_home(monkeypatch, tmp_path):
    """A home with a public key and no credentials."""
    for name in list(os.environ):
        if name.startswith(("SF_", "CRUSOE_", "ECI_", "DSTACK_", "MUSTER_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "ANSIBLE_HOME", str(tmp_path / ".ansible"))
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # each request would load all the system's certificates
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_ed25519.pub").write_text(f"{PUBLIC_KEY} me@laptop\n")
    return tmp_path


@pytest.fixture
def without_sockets():
    """Makes `cloud_account` pass requests straight to the stand-in, which is several times faster."""


@pytest.fixture
def cloud_account(request, monkeypatch, empty_home, fake_clock):
    """A function from a source's name to a new Account, which takes the place of the one before."""
    accounts = []

    def new_account(source):
        while accounts:
            accounts.pop().api.__exit__()
        accounts.append(account := ACCOUNTS[source]())
        for name, value in account.api.env.items():
            monkeypatch.setenv(name, value)
        account.api.__enter__()
        if "without_sockets" in request.fixturenames:
            monkeypatch.setattr(http, "open_url", account.api.open_url)
        return account

    yield new_account
    for account in accounts:
        account.api.__exit__()


class Account:
    """It starts without the cluster `training`, and with a running cluster of a similar name."""

    def __init__(self, api, options, variables):
        self.api, self.variables, self.messages = api, variables, []
        self.api.delay = 1
        known = ("user", *PROVIDERS[self.SOURCE].OPTIONS)
        self.options = dict.fromkeys(known) | {"api_url": api.env.get("MUSTER_API_URL")} | options
        self.waiter = Waiter(600, "provision_timeout", self.messages.append, lambda: None)
        self._other_cluster = copy.deepcopy(self.other_cluster())

    @property
    def provider(self):
        return PROVIDERS[self.SOURCE](self.options)

    @property
    def output(self):
        return "\n".join(self.messages)

    def listing(self):
        return self.provider.listing(None)

    def plan(self, own_addresses=(), **variables):
        given = {name: value for name, value in (self.variables | variables).items() if value is not None}
        request = read_request(read_settings(("provision",), given, lambda value: value), given, self.provider, None)
        request = replace(request, has_own_address=lambda name: name in own_addresses)
        return self.provider.plan_provision(request, self.waiter)

    def provision(self, **variables):
        return self.apply_plan(self.plan(**variables))

    def teardown(self):
        plan = self.waiter.retry(lambda: self.provider.plan_teardown(self.waiter))
        return self.apply_plan(plan, flow.apply_teardown)

    def apply_plan(self, plan, apply=flow.apply_plan):
        flow.show(plan, self.messages.append)
        self.messages += plan.warnings
        apply(plan, self.waiter)
        self.messages += plan.final_notes
        return plan

    def writes(self):
        reads = ("/order_preview", "/fleets/list")
        return [
            request for request in self.api.requests if request.method != "GET" and not request.path.endswith(reads)
        ]

    def outcome(self):
        """What is paid for and what exists, once the service has done all that it was told."""
        self.api.catch_up(fully=True)
        assert self.other_cluster() == self._other_cluster
        return self.resources()


class SfComputeAccount(Account):
    SOURCE, SECRET_VARIABLE = "sfcompute", "SF_API_KEY"
    UP = ({"orders": 1, "pools": 1, "partitions": 1}, NAMES)
    DOWN = ({"orders": 1, "pools": 1, "partitions": 0}, [])

    def __init__(self):
        api = sfcompute.SfComputeApi(page_size=2)
        api.add_instance(
            "training-7", "192.0.2.7", partition=api.add_partition("training2"), pool=api.add_pool("x", 1, 9)
        )
        super().__init__(api, {"partition": "training"}, {"provision_max_price": 20})

    def other_cluster(self):
        return self.api.instances[0], self.api.partitions[0], self.api.pools[0]

    def resources(self):
        counts = {
            "orders": len(self.api.orders),
            "pools": len(self.api.pools) - 1,
            "partitions": len(self.api.partitions) - 1,
        }
        return counts, [
            instance["name"] if instance["state"] == "running" else instance["state"]
            for instance in self.api.instances[1:]
        ]

    def sell_out(self):
        self.api.sold_out = True

    def set_unknown_state(self):
        self.api.instances[-1]["state"] = "migrating"


class CrusoeAccount(Account):
    SOURCE, SECRET_VARIABLE = "crusoe", "CRUSOE_SECRET_KEY"
    UP = ({"created": 2, "partitions": 1}, NAMES)
    DOWN = ({"created": 2, "partitions": 0}, [])

    def __init__(self):
        api = crusoe.CrusoeApi(page_size=2)
        api.add_vm("training-7", api.add_partition("training2")["id"])
        api.add_vm("training-8", None)
        super().__init__(api, {"partition": "training"}, {"provision_type": crusoe.H100})

    def other_cluster(self):
        return self.api.vms[:2], self.api.partitions[0]

    def resources(self):
        counts = {"created": len(self.api.created), "partitions": len(self.api.partitions) - 1}
        return counts, [vm["name"] for vm in self.api.vms[2:]]

    def sell_out(self):
        self.api.stock = 0

    def set_unknown_state(self):
        self.api.vms[-1]["state"] = "STATE_MIGRATING"


class EliceAccount(Account):
    SOURCE, SECRET_VARIABLE = "elice", "ECI_API_TOKEN"
    BUILT = ((elice.CLUSTER, 1), (elice.VM, 2), (elice.DISK, 2), (elice.NIC, 2), (elice.IP, 2))
    UP = ({"starts": 1, "clusters": 1, **dict(BUILT)}, NAMES)
    DOWN = ({"starts": 1, "clusters": 0, **dict(BUILT)}, [])

    def __init__(self):
        api = elice.EliceApi()
        api.allocate(elice.CLUSTER, api.add_cluster("training2", {"training-7": "192.0.2.7"}))
        api.allocate(elice.VM, api.tables[elice.VM][0])
        api.add(f"{elice.VM}_allocation", machine_id="deleted-vm", status="terminated", terminated="once")
        super().__init__(api, {"cluster": "training"}, {"provision_type": elice.H100})

    def build_in_the_portal(self):
        self.api.add_cluster("training", dict.fromkeys(NAMES, "192.0.2.1"))
        self.variables = {}
        return self

    def other_cluster(self):
        return [self.api.tables[kind][0] for kind in self.api.tables if kind != "virtual_network"]

    @property
    def cluster(self):
        return next(iter(self.api.existing(elice.CLUSTER, name="training")), {"id": "none"})

    @property
    def vms(self):
        return self.api.existing(elice.VM, cluster_id=self.cluster["id"])

    def resources(self):
        starts = len(self.api.tables[f"{elice.CLUSTER}_allocation"]) - 1
        up = [vm["name"] if vm["infiniband"] else "no fabric" for vm in self.vms for _ in self.api.live(elice.VM, vm)]
        built = {kind: len(self.api.existing(kind)) - 1 for kind, _ in self.BUILT}
        return {"starts": starts, "clusters": len(self.api.live(elice.CLUSTER, self.cluster)), **built}, up

    def sell_out(self):
        self.api.sold_out = True

    def set_unknown_state(self):
        self.api.live(elice.VM, self.vms[1])[0]["status"] = "migrating"


class DstackAccount(Account):
    """`dstack apply` has just made the fleet."""

    SOURCE, SECRET_VARIABLE = "dstack", "DSTACK_TOKEN"
    UP = ({"fleets": 1}, NAMES)
    DOWN = ({"fleets": 0}, [])

    def __init__(self):
        api = dstack.DstackApi()
        api.add_fleet("training2", ["192.0.2.7"])
        self.fleet = api.add_fleet("training", [None, None], status="provisioning")
        self._fate = {"status": "idle", "hostname": "192.0.2.1"}
        super().__init__(api, {"fleet": "training"}, {})
        api.later(lambda: [instance.update(self._fate) for instance in self.fleet["instances"]])

    def other_cluster(self):
        return self.api.fleets[0]

    def resources(self):
        fleets = self.api.fleets[1:]
        return {"fleets": len(fleets)}, [
            instance["name"] for f in fleets for instance in f["instances"] if instance["hostname"]
        ]

    def sell_out(self):
        self._fate = {"status": "terminated"}

    def set_unknown_state(self):
        self.fleet["instances"][1]["status"] = "migrating"


ACCOUNTS = {kind.SOURCE: kind for kind in Account.__subclasses__()}

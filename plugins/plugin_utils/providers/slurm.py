"""Provider for `source: slurm`: list a partition's nodes and its login node."""

import shlex
import sys
from dataclasses import replace

from ansible.errors import AnsibleError
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.template import Templar

from ...module_utils.common.errors import MusterError
from ...module_utils.common.login_shell import in_login_shell, read_answer
from ...module_utils.slurm import login_shell, partitions
from ..ansible_ext.connections import open_connection
from . import ssh_login
from .base import Listing, Machine, Provider
from .hosts import Hosts, is_host

LOCAL_LOGIN = Machine("login", variables={"ansible_connection": "local", "ansible_python_interpreter": sys.executable})
SINFO = f"echo; {shlex.join(partitions.SINFO)}"  # a login banner may lack its final newline
SINFO_AFTER_PROFILE = shlex.join(in_login_shell(shlex.join(partitions.SINFO), login_shell.TIMEOUT))


class SlurmProvider(Provider):
    OPTIONS = ("partition", "login")
    PROBE = False  # most sites allow SSH to a node only while one's job runs there

    def listing(self, existing_inventory: InventoryManager) -> Listing:
        login = LOCAL_LOGIN
        if self.options["login"]:
            login, *more = Hosts({"hosts": self.options["login"]}).listing(existing_inventory).machines
            if more:
                raise MusterError("`login` must be one host.")
        partition = partitions.choose(partitions.read_partitions(self._sinfo(login)), self.options["partition"])
        machines = [
            Machine(
                node["name"],
                node["address"] if node["address"] != node["name"] else None,
                details=dict(node),
                variables={"gpu_count": node["gpus"]},
            )
            for node in partition["machines"]
            if is_host(node["name"]) and is_host(node["address"])
        ]
        job = {"launch_backend": "slurm", "launch_slurm_partition": partition["name"]}
        return Listing(machines, login=replace(login, variables=login.variables | job))

    def _sinfo(self, login: Machine) -> str:
        variables = {"inventory_hostname": login.name, **login.variables}
        variables |= ssh_login.address_variables(login, self.options["user"], variables)
        variables |= ssh_login.ssh_variables(
            Templar(DataLoader(), variables), login, ssh_login.split_ssh_args(self.options["ssh_args"]), None
        )
        try:
            connection = open_connection(Templar(DataLoader(), variables))
            code, output, errors = connection.exec_command(SINFO, sudoable=False)
            text, error_text = output.decode(errors="replace"), errors.decode(errors="replace")
            if code:  # the profile may be slow, so it runs only where Slurm needs it
                output = connection.exec_command(SINFO_AFTER_PROFILE, sudoable=False)[1]
                if answer := read_answer(output.decode(errors="replace")):
                    code, text = answer
                    error_text = text
        except AnsibleError as error:
            raise MusterError(f"The login node {login.name} cannot be reached: {error.message}") from None
        if code == 127:
            where = "this machine. Name a login node with `login`"
            if login is not LOCAL_LOGIN:
                where = f"the PATH of {login.name}, even in a login shell"
            raise MusterError(
                f"Slurm's sinfo is not on {where}. If Slurm comes from `module load`, put that line in your profile, "
                f"such as ~/.bash_profile. The profile must finish within {login_shell.TIMEOUT} s, without a terminal."
            )
        if code:
            raise MusterError(f"sinfo failed: {error_text.strip()}")
        return text

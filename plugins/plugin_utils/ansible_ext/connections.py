"""Open Ansible's connection to a host outside a task."""

from ansible import constants, context
from ansible.errors import AnsibleError
from ansible.playbook.play_context import PlayContext
from ansible.plugins.connection import ConnectionBase
from ansible.plugins.loader import connection_loader
from ansible.template import Templar


def open_connection(templar: Templar) -> ConnectionBase:
    """The connection that a play would use for the host whose variables `templar` holds. It is not yet connected."""
    variables = templar.available_variables
    chosen = variables.get("ansible_connection") or context.CLIARGS.get("connection") or constants.DEFAULT_TRANSPORT
    name = templar.template(chosen)
    play = PlayContext()
    play.remote_addr = templar.template(variables.get("ansible_host", variables["inventory_hostname"]))
    connection = connection_loader.get(name, play, new_stdin=None)  # as a play passes it; some plugins need it
    if connection is None:
        raise AnsibleError(f"There is no connection plugin {name}.")
    wanted = constants.config.get_plugin_vars("connection", connection._load_name)
    keywords = {key: value for key in ("remote_user", "timeout") if (value := context.CLIARGS.get(key))}
    connection.set_options(keywords, {key: templar.template(variables[key]) for key in wanted if key in variables})
    return connection

"""What to type next."""

import os
import shlex

from ansible import constants, context


def next_command(playbook: str, *extra: str) -> str:
    """The command line for another of our playbooks, in the form and with the inventory of the one that is running."""
    folder = os.path.dirname(str((context.CLIARGS.get("args") or [""])[-1]))
    beside = os.path.join(folder, f"{playbook}.yml")
    ours = os.path.basename(folder) == "playbooks" and os.path.exists(beside)
    words = ["ansible-playbook", beside if ours else f"muster.cluster.{playbook}"]
    for source in context.CLIARGS.get("inventory") or ():
        if source not in constants.DEFAULT_HOST_LIST:
            words += ["-i", short_path(source)]
    if user := context.CLIARGS.get("remote_user"):
        words += ["-u", user]
    if context.CLIARGS.get("become"):  # the run is in that user's home
        words += ["--become", *(["--become-user", user] if (user := context.CLIARGS.get("become_user")) else [])]
    return shlex.join([*words, *extra])


def short_path(path: str | os.PathLike[str]) -> str:
    """A controller path as the user would type it from here."""
    return os.fspath(path).removeprefix(os.getcwd() + "/")

"""Make a shell line fail when a program in one of its pipelines does, as in `python train.py | tee log`.

`set -o pipefail` would also fail `yes | head -1` and `grep missing file | wc -l`, and change what `if a | grep -q x`
decides. So each pipeline that needs it gets a call to a function of `templates/pipelines.sh.j2` instead. The calls are
added within lines, so bash's line numbers stay the user's.
"""

import functools
import re
import shlex
from collections.abc import Iterator

from .shell_syntax import Block, Command, Pipeline, Statement, UnsupportedSyntax, parse

MAX_BYTES = 125_000  # Linux takes 128 KiB for one argument

# These search, report or move files, and often exit with 1 to say "nothing found". Any other command is a program.
_UTILITIES = re.compile(
    r"\[|:|true|test|echo|printf|yes|seq|sleep|wait|cd|pwd|export|set|unset|read|exit|return|break|continue"
    r"|[efz]?grep|rg|diff|cmp|comm|[gm]?awk|sed|jq|cut|tr|sort|uniq|wc|head|tail|z?cat|tee|ts|column|paste|shuf"
    r"|ls|find|stat|file|du|df|tree|cp|mv|rm|ln|mkdir|touch|chmod|sync|tar|gzip|dd|git|which|type|whereis|ldd|ldconfig"
    r"|date|hostname|uname|id|whoami|printenv|nproc|free|uptime|ulimit|mount|dmesg|lsof|ps|pgrep|pkill|kill"
    r"|ls(cpu|pci|mod|blk)|ip|ss|ifconfig|ping|getent|dpkg|rpm|nvcc|(nvidia|rocm|amd)-smi|ibstat(us)?|ibv_dev\w+"
    r"|ibdev2netdev|ofed_info|squeue|sinfo|scontrol"
)
# What may come before a command's name: assignments, commands that run another, and their options and numbers.
_PREFIX = re.compile(
    r"\w+(\[.*\])?\+?=.*|sudo|env|command|exec|nice|nohup|stdbuf|timeout|time|xargs|-.*|[\d.]+[smhd]?|\{\}", re.S
)
_READ_EVERYTHING = ("tee", "cat")


@functools.cache
def add_checks(line: str) -> str:
    """The line with checks added, or unchanged if it needs none, handles pipelines itself, or cannot be parsed."""
    if "|" not in line or re.search(r"(?m)^[^#\n]*\b(set|shopt)\s[^#\n]*\bpipefail\b|\$\{?PIPESTATUS\b", line):
        return line
    try:
        script = parse(line)
    except UnsupportedSyntax:
        return line
    editor = _Editor(line)
    editor.check_block(script)
    edited = editor.result()
    return edited if len(edited.encode(errors="replace")) <= MAX_BYTES else line


class _Editor:
    """A pipeline's id is its position in the line."""

    def __init__(self, line: str) -> None:
        self._line = line
        self._insertions: dict[int, str] = {}

    def result(self) -> str:
        return "".join(self._insertions.get(index, "") + char for index, char in enumerate([*self._line, ""]))

    def check_block(self, block: Block) -> list[int]:
        """Returns the ids of the pipelines that decide whether the block failed.

        They are those of its last statement with a program in it. The `echo done` after that must not hide a failure.
        """
        deciding: list[int] = []
        hidden = False
        for statement in block:
            ids = self._check_statement(statement)
            if any(_programs(command) for pipeline in statement for command in pipeline.commands):
                deciding, hidden = ids, False
            elif self._handles_failure(statement):
                deciding = []
            else:
                hidden = True
        if deciding and hidden and block[-1][-1].operator != "&":
            self._append(block[-1][-1].end, f"; muster_fail_if_failed {' '.join(map(str, deciding))}")
        return deciding

    def _check_statement(self, statement: Statement) -> list[int]:
        ids = []
        for pipeline in statement:
            if not pipeline.negated:
                ids += self._check_pipeline(pipeline)
            if pipeline.operator in ("||", "&"):
                ids = []
        return ids

    def _check_pipeline(self, pipeline: Pipeline) -> list[int]:
        commands = pipeline.commands
        ids = [each for command in commands for body in command.bodies for each in self.check_block(body)]
        writers = [index for index, command in enumerate(commands[:-1]) if _programs(command)]
        # Braces around a background pipeline would change what `$!` names.
        if not writers or pipeline.operator == "&" or _is_test(commands[-1]):
            return ids
        stages = []
        for index, command in enumerate(commands):
            may_close = index > writers[0] and _name(command) not in _READ_EVERYTHING
            if may_close:
                self._wrap(command.start, command.end, f"muster_reader_done {pipeline.start}.{index}")
            program = _programs(command)[-1] if index in writers else ""
            stages.append(shlex.quote(f"{'reader' if may_close else ''}:{program}"))
        self._wrap(pipeline.start, pipeline.end, f"muster_check_pipeline {pipeline.start} {' '.join(stages)}")
        return [*ids, pipeline.start]

    def _handles_failure(self, statement: Statement) -> bool:
        first, text = statement[0].commands[0], self._line[statement[0].start : statement[-1].end]
        return _name(first) in ("true", ":") or ("$?" in text and _name(first) not in ("echo", "printf"))

    def _wrap(self, start: int, end: int, call: str) -> None:
        self._append(start, "{ ")
        self._append(end, f"; {call}; }} ")

    def _append(self, position: int, text: str) -> None:
        self._insertions[position] = self._insertions.get(position, "") + text


def _name(command: Command) -> str:
    word = next((word for word in command.words if not _PREFIX.fullmatch(word)), "")
    return re.sub(r"""['"\\]""", "", word).rpartition("/")[2].partition("\n")[0]


def _programs(command: Command) -> list[str]:
    return [name for each in _walk(command) if (name := _name(each)) and not _UTILITIES.fullmatch(name)]


def _walk(command: Command) -> Iterator[Command]:
    yield command
    for block in (*command.conditions, *command.bodies):
        for inner in (each for statement in block for pipeline in statement for each in pipeline.commands):
            yield from _walk(inner)


def _is_test(command: Command) -> bool:
    """A pipeline that ends in `grep -q` asks a question, and grep's exit code is the answer."""
    quiet = any(re.fullmatch(r"-[a-zA-Z]*q[a-zA-Z]*|--quiet|--silent", word) for word in command.words)
    return quiet and _name(command).endswith("grep")

"""Parse as much of bash's grammar as it takes to find the pipelines of a script, and their positions in its text."""

import re
from dataclasses import dataclass, field


class UnsupportedSyntax(Exception):
    """The text is not valid bash, or uses syntax that this parser does not know."""


@dataclass
class Command:
    start: int
    end: int = 0
    words: list[str] = field(default_factory=list)  # of a simple command, as written, without redirections
    bodies: list["Block"] = field(default_factory=list)  # of a group, loop, `if`, `case` or function
    conditions: list["Block"] = field(default_factory=list)  # of `if`, `while` and `until`


@dataclass
class Pipeline:
    start: int
    commands: list[Command]
    negated: bool
    operator: str = ""  # what follows it: "&&", "||", "&" or nothing

    @property
    def end(self) -> int:
        return self.commands[-1].end


Statement = list[Pipeline]  # joined by && and ||
Block = list[Statement]

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"(?:\d*|\{\w+\})(<<<|<<-|<<|<&|>&|<>|>>|>\||[<>](?!\())|&>>?")
_KEYWORD = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\]|-p)(?=[\s;&|()<>]|$)")
_BLOCK_ENDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
_QUOTED = re.compile(r"\\.|'[^']*'|\$'(?:\\.|[^'\\])*'|`(?:\\.|[^`\\])*`", re.S)
_IN_DOUBLE_QUOTES = re.compile(r"\\.|`(?:\\.|[^`\\])*`", re.S)


def parse(text: str) -> Block:
    parser = _Parser(text)
    try:
        block = parser.block()
    except RecursionError:
        raise UnsupportedSyntax from None
    if parser.position < len(text):
        raise UnsupportedSyntax
    return block


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self._heredocs: list[re.Pattern[str]] = []  # the last lines of those that start at the next newline

    def block(self) -> Block:
        statements: Block = []
        while True:
            self._skip_lines()
            if self._keyword() in _BLOCK_ENDS or self._at(r"\)|;;|;&|\Z"):
                return statements
            statement = [self._pipeline()]
            while operator := self._take(r"&&|\|\|"):
                statement[-1].operator = operator
                self._skip_lines()
                statement.append(self._pipeline())
            if self._take(r"&|;(?![;&])") == "&":
                statement[-1].operator = "&"
            statements.append(statement)

    def _pipeline(self) -> Pipeline:
        self._skip_blanks()
        start, negated = self.position, False
        while (keyword := self._keyword()) in ("!", "time", "-p"):
            negated = negated or keyword == "!"
            self.position += len(keyword)
        commands = [self._command()]
        while self._take(r"\|&|\|(?!\|)"):
            self._skip_lines()
            commands.append(self._command())
        return Pipeline(start, commands, negated)

    def _command(self) -> Command:
        self._skip_blanks()
        command = Command(self.position)
        compound = self._compound(command)
        command.end = self.position
        while True:
            if not self._redirection():
                if compound or not (word := self._word()):
                    break
                command.words.append(word)
            command.end = self.position
        if command.end == command.start:
            raise UnsupportedSyntax
        return command

    def _compound(self, command: Command) -> bool:
        """Read a compound command, if one starts here."""
        keyword = self._keyword()
        if self._at(r"\(\("):
            self._skip_brackets("(", ")")
        elif self._take(r"\("):
            command.bodies.append(self._block_until(r"\)"))
        elif self._take(r"function[ \t]+[\w:.-]+(?:[ \t]*\([ \t]*\))?|[\w:.-]+[ \t]*\([ \t]*\)"):
            self._skip_lines()
            return self._compound(command)
        elif keyword in ("{", "[[", "if", "while", "until", "for", "select", "case"):
            self.position += len(keyword)
            if keyword == "{":
                command.bodies.append(self._block_until(r"\}"))
            elif keyword == "[[":
                while not self._take(r"\]\]"):
                    self._skip_lines()
                    self._expect(self._take(r"[()<>&|]") or self._at(r"\]\]") or self._word())
            elif keyword == "if":
                self._if(command)
            elif keyword == "case":
                self._case(command)
            else:
                self._loop(command, has_condition=keyword in ("while", "until"))
        else:
            self._expect(keyword not in (*_BLOCK_ENDS, "coproc"))
            return False
        return True

    def _if(self, command: Command) -> None:
        while not command.bodies or self._take("elif"):
            command.conditions.append(self._block_until("then"))
            command.bodies.append(self.block())
        if self._take("else"):
            command.bodies.append(self.block())
        self._expect(self._take("fi"))

    def _loop(self, command: Command, has_condition: bool) -> None:
        if has_condition:
            command.conditions.append(self.block())
        else:
            if self._at(r"\(\("):
                self._skip_brackets("(", ")")
            while self._word():
                pass
            self._take(";")
            self._skip_lines()
        self._expect(self._take(r"do\b"))
        command.bodies.append(self._block_until("done"))

    def _case(self, command: Command) -> None:
        self._word()
        self._skip_lines()
        self._expect(self._take(r"in\b"))
        self._skip_lines()
        while not self._take(r"esac\b"):
            while not self._take(r"\)"):
                self._expect(self._take(r"[(|]") or self._word())
            command.bodies.append(self.block())
            self._take(r";;&|;;|;&")
            self._skip_lines()

    def _block_until(self, end: str) -> Block:
        block = self.block()
        self._expect(self._take(end))
        return block

    def _redirection(self) -> bool:
        self._skip_blanks()
        if not (found := _REDIRECTION.match(self.text, self.position)):
            return False
        self.position = found.end()
        target = self._word()
        self._expect(target)
        if found[1] in ("<<", "<<-"):
            indent = r"\t*" if found[1] == "<<-" else ""
            delimiter = re.escape(re.sub(r"""['"\\]""", "", target))
            self._heredocs.append(re.compile(rf"^{indent}{delimiter}$\n?", re.M))
        return True

    def _word(self) -> str:
        self._skip_blanks()
        start = self.position
        while char := self.text[self.position : self.position + 1]:
            if self.text.startswith(("<(", ">("), self.position):
                self.position += 2
                self._block_until(r"\)")
            elif char == "(" and self.position > start and self.text[self.position - 1] in "=?*+@!":
                self._skip_brackets("(", ")")  # an array, or an extended glob
            elif char in " \t\n;&|()<>":
                break
            else:
                self._skip_part()
        return self.text[start : self.position]

    def _skip_part(self, in_quotes: bool = False) -> None:
        """Move past one character, or past the whole quotation or expansion that starts here."""
        text, position = self.text, self.position
        if found := (_IN_DOUBLE_QUOTES if in_quotes else _QUOTED).match(text, position):
            self.position = found.end()
        elif text.startswith(("$((", "${"), position):
            self.position += 1
            self._skip_brackets(*("{}" if text[self.position] == "{" else "()"))
        elif text.startswith("$(", position):
            self.position += 2
            self._block_until(r"\)")
        elif text.startswith('"', position):
            self.position += 1
            while not text.startswith('"', self.position):
                self._skip_part(in_quotes=True)
            self.position += 1
        else:
            self._expect(position < len(text) and (in_quotes or text[position] not in "'`"))
            self.position += 1

    def _skip_brackets(self, opening: str, closing: str) -> None:
        self.position += 1
        while not self.text.startswith(closing, self.position):
            if opening == "(" and self.text.startswith(opening, self.position):
                self._skip_brackets(opening, closing)
            elif opening == "(" and (comment := re.compile(r"\s#.*").match(self.text, self.position)):
                self.position = comment.end()
            else:
                self._skip_part()
        self.position += 1

    def _skip_blanks(self) -> None:
        if found := _BLANK.match(self.text, self.position):
            self.position = found.end()

    def _skip_lines(self) -> None:
        while self._take("\n"):
            while self._heredocs:
                last_line = self._heredocs.pop(0).search(self.text, self.position)
                self.position = last_line.end() if last_line else len(self.text)

    def _keyword(self) -> str:
        return self._at(_KEYWORD.pattern) or ""

    def _at(self, pattern: str) -> str | None:
        """The next text, if it matches. The end of the script counts as a newline."""
        self._skip_blanks()
        found = re.compile(pattern).match(self.text, self.position)
        return (found[0] or "\n") if found else None

    def _take(self, pattern: str) -> str | None:
        if taken := self._at(pattern):
            self.position += len(taken)
        return taken

    @staticmethod
    def _expect(found: object) -> None:
        if not found:
            raise UnsupportedSyntax

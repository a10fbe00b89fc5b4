"""Applies the dialects' rules: what launchers, schedulers and shells say of a job."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankscope._native.words import WordFinder
from rankscope.core.model.signals import FAULTS, SIGKILL, SIGTERM, signal_named
from rankscope_flight_recorder.readers.logs.dialects import DIALECTS
from rankscope_flight_recorder.readers.logs.dialects.rules import Rule, Says, Trait
from rankscope_flight_recorder.readers.logs.evidence import Event, Evidence, Exit, written_by
from rankscope_flight_recorder.readers.logs.lines import LONGEST_MESSAGE, Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

RULES = [rule for dialect in DIALECTS for rule in dialect.rules]
_MARKS = WordFinder([rule.mark for rule in RULES])
_BANNER_MARKS = WordFinder([rule.mark for rule in RULES if rule.lines > 1])
_MOST_TASKS = 512  # in one line, which is about one node
_STATUS_OF_A_SIGNAL = 128  # as a shell passes it on
# What follows these is worth reading line by line.
_NEWS = (
    Says.EXIT,
    Says.STOPPING,
    Says.OUT_OF_MEMORY,
    Says.NODE_FAILED,
    Says.STOPPED,
    Says.TIME_LIMIT,
)

_compiled = functools.cache(re.compile)  # most logs need few of the patterns


class _Statement(NamedTuple):
    rule: Rule
    line: Line
    fields: dict[str, str | None]

    def number(self, name: str) -> int | None:
        digits = self.fields.get(name)
        return int(digits) if digits else None


def _rules_marked_in(text: str) -> list[Rule]:
    return [RULES[index] for index in _MARKS.present(text)]


def meaning_of(text: str) -> Says | None:
    """None if no dialect knows the line. The first line of a banner says nothing yet."""
    for rule in _rules_marked_in(text):
        if rule.lines > 1:
            return Says.NOTHING
        if _compiled(rule.pattern).search(text):
            return rule.says
    return None


def holds_a_launchers_line(text: str) -> bool:
    """With a number in it, so that the source code or the notes beside a job's logs do not."""
    position = _MARKS.first_from(text, 0)
    while position < len(text):
        end = text.find("\n", position) + 1 or len(text)
        line = text[text.rfind("\n", 0, position) + 1 : end][:LONGEST_MESSAGE].rstrip()
        banner = " ".join(text[end - len(line) - 1 : end + 400].split())
        for rule in _rules_marked_in(line):
            said = _compiled(rule.pattern).search(line if rule.lines == 1 else banner)
            if said and rule.says is not Says.FINISHED and re.search(r"\d", said[0]):
                return True
        position = _MARKS.first_from(text, end)
    return False


def begins_a_banner(text: str) -> bool:
    return bool(_BANNER_MARKS.present(text))


class LauncherScanner:
    def __init__(self, evidence: Evidence, on_progress: Callable[[Line], None]) -> None:
        self._evidence = evidence
        self._step_is_ending = False
        self._banners: dict[Origin, list[tuple[Rule, list[Line]]]] = {}
        """The rules of several lines that each stream has begun, and their lines so far."""
        self._handlers: dict[Says, Callable[[_Statement], None]] = {
            Says.NOTHING: lambda statement: None,
            Says.PROGRESS: lambda statement: on_progress(statement.line),
            Says.STARTED: self._started,
            Says.NODE: self._node,
            Says.EXIT: self._exit,
            Says.STOPPING: self._stopping,
            Says.OUT_OF_MEMORY: self._out_of_memory,
        }

    def feed(self, line: Line) -> bool:
        rules = _rules_marked_in(line.text)
        if not rules and not self._banners:
            return False
        statement = self._in_one_line(line, rules) or self._in_a_banner(line, rules)
        if not statement:
            return False
        rule = statement.rule
        self._evidence.is_understood = True
        if Trait.STARTS_RANKS in rule.traits:
            self._evidence.launcher_nodes.add(line.origin.node)
        self._handlers.get(rule.says, self._event)(statement)
        return rule.says in _NEWS and Trait.IN_TRACEBACK not in rule.traits

    def _in_one_line(self, line: Line, rules: list[Rule]) -> _Statement | None:
        for rule in rules:
            if rule.lines == 1 and (match := _compiled(rule.pattern).search(line.text)):
                return _Statement(rule, line, match.groupdict())
        return None

    def _in_a_banner(self, line: Line, rules: list[Rule]) -> _Statement | None:
        banners = self._banners.pop(line.origin.stream, [])
        banners += [(rule, []) for rule in rules if rule.lines > 1]
        for rule, lines in banners:
            lines.append(line)
            text = " ".join(word for part in lines for word in part.text.split())
            if match := _compiled(rule.pattern).search(text):
                return _Statement(rule, line._replace(text=text), match.groupdict())
        if unfinished := [(rule, lines) for rule, lines in banners if len(lines) < rule.lines]:
            self._banners[line.origin.stream] = unfinished
        return None

    def _event(self, statement: _Statement) -> None:
        says = statement.rule.says
        if says in (Says.STEP_ENDING, Says.STOPPED, Says.TIME_LIMIT, Says.NODE_FAILED):
            self._step_is_ending = True
        if says is not Says.STEP_ENDING:
            host, pid = statement.fields.get("host"), statement.number("pid")
            self._evidence.events.append(Event(statement.line, statement.rule, host, pid))

    def _started(self, statement: _Statement) -> None:
        self._evidence.origins.add(self._subject(statement).origin)
        self._event(statement)

    def _node(self, statement: _Statement) -> None:
        nodes, per_node, node_rank = (
            statement.number(name) or 0 for name in ("nodes", "per_node", "node_rank")
        )
        first = written_by(statement.line, local_rank=0, rank=node_rank * per_node)
        self._evidence.origins.add(first.origin)
        self._evidence.world_size = max(self._evidence.world_size, nodes * per_node)

    def _stopping(self, statement: _Statement) -> None:
        self._evidence.stopped.add((statement.line.origin.node, statement.number("pid") or 0))

    def _subject(self, statement: _Statement) -> Line:
        """The line, as if the process that it is about had written it."""
        line, rank = statement.line, statement.number("rank")
        if rank is None and not line.origin.in_actor:
            rank = statement.number("engine_rank")
        if Trait.AROUND_LAUNCHERS in statement.rule.traits and self._evidence.launcher_nodes:
            rank = None
        local_rank, pid = statement.number("local"), statement.number("pid")
        if Trait.OF_ITSELF in statement.rule.traits:
            return line._replace(origin=line.origin._replace(pid=pid))
        return written_by(line, local_rank, rank, pid)

    def _exit(self, statement: _Statement) -> None:
        traits, line = statement.rule.traits, self._subject(statement)
        code = self._code(statement)
        is_of_a_launcher = Trait.AROUND_LAUNCHERS in traits and line.origin.rank is None
        exit = Exit(line, code, statement.fields.get("host"), traits=traits)
        if is_of_a_launcher:
            exit.traits |= Trait.VAGUE
        if Trait.ONCE_PER_RANK in traits:
            exit.attempt_mark = line.origin.rank
            self._evidence.origins.add(line.origin)
        elif "launcher" in statement.fields:
            # In containers, a process of another node may have had the same id.
            self._evidence.stopped.discard((line.origin.node, line.origin.pid or 0))
            if launcher := statement.fields["launcher"]:
                exit.attempt_mark = line.origin.node, launcher  # it names one failure each time
        if statement.fields.get("tasks"):
            for about in self._tasks(statement):
                self._evidence.exits.append(Exit(about, code, exit.host, traits=traits))
        else:
            self._evidence.exits.append(exit)

    def _code(self, statement: _Statement) -> int | None:
        """Negative for a signal."""
        code = statement.number("code")
        if name := statement.fields.get("signal"):
            signal = int(name) if name.isdecimal() else signal_named(name)
            code = -signal if signal else None
        elif code and code - _STATUS_OF_A_SIGNAL in (*FAULTS, SIGKILL, SIGTERM):
            code = _STATUS_OF_A_SIGNAL - code
        by_the_scheduler = self._step_is_ending and Trait.VAGUE in statement.rule.traits
        return -SIGTERM if code == -SIGKILL and by_the_scheduler else code

    def _out_of_memory(self, statement: _Statement) -> None:
        about = statement.line._replace(origin=Origin(pid=statement.number("pid")))
        self._evidence.exits.append(Exit(about, -SIGKILL, out_of_memory=True, traits=Trait.VAGUE))
        tasks = list(itertools.islice(self._tasks(statement), 2))
        # Slurm says this of every task on the node, whichever of them the kernel killed.
        if len(tasks) == 1:
            host = statement.fields["host"]
            self._evidence.exits.append(Exit(tasks[0], -SIGKILL, host, traits=Trait.VAGUE))

    def _tasks(self, statement: _Statement) -> Iterator[Line]:
        """The line as if written by each of `0-2,5`."""
        ranges = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", statement.fields.get("tasks") or "")
        tasks = (
            task for first, last in ranges for task in range(int(first), int(last or first) + 1)
        )
        for task in itertools.islice(tasks, _MOST_TASKS):
            yield statement.line._replace(origin=Origin(f"task {task}", task))

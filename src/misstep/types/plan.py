"""The plan format: numbered calls whose arguments may refer to earlier results.

    1. find_user(email="ana@example.com")
    2. last_order(user=$1.id)

A line of `...` stops the plan, so that the planner can read the results and go on.
Text is parsed with `ast` and never evaluated.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from misstep.core.values import as_data, as_json, one_line, shorten
from misstep.types.task import LOOK, Task
from misstep.types.tools import ANSWER, ENDINGS

LINE = re.compile(r"(?:(\d{1,6})[.)]\s*)?(\d*[A-Za-z_][\w.\-/]*)\s*\((.*)\)", re.DOTALL)
STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
BARE_NAME = r"""[^\s"'=,(){}]+"""
"""An argument's name that this does not match is written in quotes."""
# Strings come first so that nothing inside them is rewritten.
NOT_PYTHON = re.compile(rf"({STRING})(\s*=)?|(?<![^\s,])({BARE_NAME})(?=\s*=)|\$(\d{{1,6}})")
REFERENCE, KEYWORD = "__step_", "__keyword_"
JSON_NAMES = {"true": True, "false": False, "null": None}
MALFORMED = 'not a call; write tool(name="value")'


@dataclass(frozen=True)
class Reference:
    step: int
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        parts = (f".{p}" if isinstance(p, str) and p.isidentifier() else f"[{as_json(p)}]" for p in self.path)
        return f"${self.step}{''.join(parts)}"

    def follow(self, results: Mapping[int, Any]) -> Any:
        if self.step not in results:
            raise ValueError(f"step {self.step} has no result")
        value = results[self.step]
        for part in self.path:
            try:
                value = value[part]
            except (LookupError, TypeError):
                fields = f"; it has {', '.join(value)}" if isinstance(value, dict) and value else ""
                raise ValueError(f"{self} does not exist{fields}") from None
        return value


@dataclass(frozen=True)
class Call:
    number: int
    tool: str = ""
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    line: int = 0
    """This is the line of the planner's text that the call came from, counted from 0."""
    problem: str = ""
    """This says why the call cannot be run."""
    source: str = ""
    looks: bool = False
    """The planner reads the results after this call, before it writes any more."""

    def __str__(self) -> str:
        if self.problem:
            return shorten(one_line(self.source), 80)
        named = (f"{written_name(name)}={_render(value)}" for name, value in self.kwargs.items())
        return f"{self.tool}({', '.join([*map(_render, self.args), *named])})"

    @property
    def uses(self) -> list[int]:
        steps: set[int] = set()
        substitute([self.args, self.kwargs], lambda reference: steps.add(reference.step))
        return sorted(steps)

    def with_references(self, change: Callable[[Reference], Any]) -> "Call":
        return replace(self, args=substitute(self.args, change), kwargs=substitute(self.kwargs, change))


Plan = list[Call]


def parse_plan(text: str, start: int = 1, cut: bool = False) -> Plan:
    """Parse the calls in `text`, numbered from `start`, up to the first ending or malformed line.

    `cut` says that the text stopped at the token limit, so that its last line may be unfinished.
    """
    lines = text.split("\n")
    calls: Plan = []
    for index, source in enumerate(lines):
        if not source.strip() or source.strip().startswith("```"):
            continue
        if source.strip() == LOOK and calls:
            calls[-1] = replace(calls[-1], looks=True)
            continue
        call = replace(_parse_call(source.strip(), start + len(calls)), line=index)
        if cut and index == len(lines) - 1:
            call = replace(call, problem="cut off at the token limit, so not run")
        calls.append(call)
        if call.problem or call.tool in ENDINGS:
            break
    return renumber(calls, start)


def solution_plan(task: Task) -> Plan:
    """Return the task's solution, ending in its `answer` where the user gave that separately."""
    lines = list(task.solution or [])
    plan = parse_plan("\n".join(lines))
    if task.answer is not None and not (plan and plan[-1].tool in ENDINGS):
        return parse_plan("\n".join([*lines, f"{ANSWER}({as_json(task.answer)})"]))
    return plan


def renumber(calls: Iterable[Call], start: int, earlier: Mapping[int, int] | None = None) -> Plan:
    """Number the calls from `start`, with references following the calls that they point to."""
    moved = dict(earlier or {})
    plan: Plan = []
    for number, call in enumerate(calls, start):
        followed = call.with_references(lambda ref: replace(ref, step=moved.get(ref.step, ref.step)))
        plan.append(replace(followed, number=number))
        moved[call.number] = number
    return plan


def render_plan(plan: Plan) -> str:
    return "\n".join(f"{call.number}. {call}" + f"\n{LOOK}" * call.looks for call in plan)


def solution_lines(plan: Plan) -> list[str]:
    """Write a plan that is numbered from 1 as a task's `solution`."""
    return [line for call in plan for line in [str(call), *[LOOK] * call.looks]]


def up_to_look(plan: Plan) -> Plan:
    """Return the calls that run before the planner first stops to look."""
    return plan[: next((count for count, call in enumerate(plan, 1) if call.looks), None)]


def substitute(value: Any, change: Callable[[Reference], Any]) -> Any:
    if isinstance(value, Reference):
        return change(value)
    if isinstance(value, list):
        return [substitute(item, change) for item in value]
    if isinstance(value, dict):
        return {key: substitute(item, change) for key, item in value.items()}
    return value


def _parse_call(source: str, number: int) -> Call:
    malformed = Call(number, problem=MALFORMED, source=re.sub(r"^\d+[.)]\s*", "", source))
    match = LINE.fullmatch(source)
    if not match:
        return malformed
    try:
        with warnings.catch_warnings(action="ignore"):
            python = NOT_PYTHON.sub(_as_python, match[3])
            node = ast.parse(f"f({python})", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return malformed
        kwargs = {_shown(k.arg): _value(k.value) for k in node.keywords if k.arg}
        if len(kwargs) != len(node.keywords):
            return replace(malformed, problem="give each argument once, by name")
        args = [_value(argument) for argument in node.args]
    except TypeError:
        return replace(malformed, problem="arguments must be literals or references such as $1.id")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return malformed
    return Call(int(match[1] or number), match[2], args, kwargs, source=malformed.source)


def _as_python(match: re.Match[str]) -> str:
    text, equals, name, step = match.groups()
    if text:
        return f"{_hidden(ast.literal_eval(text))}=" if equals else text
    return REFERENCE + step if step else _hidden(name)


def written_name(name: str) -> str:
    return name if re.fullmatch(BARE_NAME, name) else as_json(name)


def _hidden(name: str) -> str:
    """Turn an argument's name into one that Python takes, as it would not take `from` or `$top`."""
    return KEYWORD + name.encode().hex()


def _shown(name: str) -> str:
    return bytes.fromhex(name.removeprefix(KEYWORD)).decode() if name.startswith(KEYWORD) else name


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | bool() | int() | None as constant):
            return as_data(constant)
        case ast.Constant(value=float() as real) if math.isfinite(real):
            return real
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return -_value(node.operand)
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
        case ast.Name() if node.id in JSON_NAMES:
            return JSON_NAMES[node.id]
        case ast.Name() if re.fullmatch(REFERENCE + r"\d+", node.id):
            return Reference(int(node.id.removeprefix(REFERENCE)))
        case ast.Attribute() | ast.Subscript():
            base = _value(node.value)
            part = node.attr if isinstance(node, ast.Attribute) else _value(node.slice)
            if isinstance(base, Reference) and isinstance(part, str | int):
                return Reference(base.step, (*base.path, part))
    raise TypeError


def _render(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_render, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {_render(item)}" for key, item in value.items()) + "}"
    return as_json(value) if isinstance(value, str) else str(value)

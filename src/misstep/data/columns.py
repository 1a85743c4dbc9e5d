"""Making a task of a row, whatever its columns are called and however their values were written as text."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from misstep.config.schema import Columns
from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.values import as_data
from misstep.core.yaml import Padded
from misstep.data.cells import refuse_padded, type_columns, typed
from misstep.data.literals import UNREAD, literal
from misstep.data.logs.conversations import read_whole
from misstep.data.logs.episodes import last_turn
from misstep.data.tables import folded
from misstep.types.messages import USER
from misstep.types.plan import Call
from misstep.types.task import Task

KEYS = [name for name in Task.model_fields if name not in ("place", "history", "is_logged", "reply")]
CONVERSATION_KEYS = {"system", "messages", "user"}
"""These are common words, so a column that only resembles one is not taken for a typo."""
GREETING = "Hello."
WHOLE_ROW = "*"
FROM_RESET = "(the text that `reset` returns)"
"""This stands for an empty prompt until the environment has been asked."""


class Reader:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.gathered = columns.setup if isinstance(columns.setup, list) else []
        column_names = {key: name if isinstance(name := getattr(columns, key), str) else key for key in KEYS}

        def is_setup(key: str) -> bool:
            return key in CONVERSATION_KEYS and (
                columns.setup == WHOLE_ROW or key in map(folded, self.gathered)
            )

        self._keys = {folded(key): key for key in KEYS if column_names[key] == key and not is_setup(key)}
        self._keys |= {folded(name): key for key, name in column_names.items() if name != key}
        self._seen_columns: set[str] = set()
        self.unused: dict[str, str] = {}
        """This maps each column that nothing reads to its first place."""

    def tasks(self, rows: Iterable[tuple[str, Any]], hints: Mapping[str, Any] | None) -> list[Task]:
        """Make tasks of rows. `hints` are `reset`'s. With None, each cell is typed alone, as in version 1."""
        read = [(place, row if isinstance(row, Task) else self._read_row(place, row)) for place, row in rows]
        setups = [
            (p, row["setup"])
            for p, row in read
            if isinstance(row, dict) and isinstance(row.get("setup"), dict)
        ]
        if hints is None:
            for _, setup in setups:
                setup |= {name: typed(value) for name, value in setup.items()}
        else:
            type_columns(setups, hints)
        return [self._task(place, row) for place, row in read]

    def _read_row(self, place: str, row: Any) -> dict[str, Any]:
        if not isinstance(row, dict):
            raise UserError(f'{place}: a task is an object such as {{"goal": "..."}}, one on each line.')
        with self._explained(place):
            limits.check_size(row)
            fields = {key: _read(key, value) for key, value in self._fields(place, row).items()}
        if isinstance(fields.get("setup"), dict):  # YAML's aliases may share one between tasks.
            fields["setup"] = dict(fields["setup"])
        return fields

    def _task(self, place: str, fields: Task | dict[str, Any]) -> Task:
        if isinstance(fields, Task):
            return fields.model_copy(update={"place": place, "history": []})
        with self._explained(place):
            limits.check_size(fields)
            refuse_padded([fields.get(key) for key in ("setup", "solution")])
            # A simulated user can open the conversation, unless a column that nothing reads may be the goal.
            if fields.get("user") and not (self.unused or fields.keys() & {"goal", "messages"}):
                fields["goal"] = GREETING
            task = Task(**_with_conversation(place, as_data(fields)), place=place)
        if len(task.followups) >= limits.TURNS:
            raise UserError(
                f"{place}: the task has more than {limits.TURNS} turns. Split it, or use `messages`."
            )
        return task

    @contextmanager
    def _explained(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] != ("goal",):
                raise UserError(f"{place}: `{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from None
            others = f", or set `columns.goal` to one of {', '.join(self.unused)}" if self.unused else ""
            raise UserError(
                f"{place}: `{self.columns.goal}` is missing or is not text. Say what the agent should "
                f"do{others}."
            ) from None
        except ValueError as error:
            raise UserError(f"{place}: the task is {error}. Let `reset` load its data.") from None

    def check_found(self, source: str) -> None:
        named = [name for name, key in self._keys.items() if name != key and name != WHOLE_ROW]
        for name in [*named, *map(folded, self.gathered)]:
            if name not in self._seen_columns:
                raise UserError(f"{source}: `columns` names `{name}`, but no task has that. Check its name.")

    def _fields(self, place: str, row: dict[Any, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        setup: dict[str, Any] = {}
        gathered, ignored = {folded(n): n for n in self.gathered}, set(map(folded, self.columns.ignore))
        # pandas writes NaN for an empty cell.
        filled = {name: value for name, value in row.items() if value is not None and value == value}
        for name, value in ((str(name).strip(), value) for name, value in filled.items()):
            self._seen_columns.add(plain := folded(name))
            if plain in ignored:
                continue
            if self.columns.setup == WHOLE_ROW or plain in gathered:
                setup[gathered.get(plain, name)] = value
            elif plain.startswith("setup."):
                setup[name.partition(".")[2]] = value
            elif plain not in self._keys:
                self._note_unused(place, name, row)
            if (key := self._keys.get(plain)) and fields.setdefault(key, value) != value:
                raise UserError(f"{place}: `{key}` is given twice, once as `{name}`. Keep one.")
        if setup and "setup" in fields:
            raise UserError(f"{place}: `setup` is given both whole and column by column. Keep one.")
        return fields | ({"setup": setup} if setup else {})

    def _note_unused(self, place: str, name: str, row: dict[Any, Any]) -> None:
        absent = self._keys.keys() - set(map(folded, row)) - CONVERSATION_KEYS
        if close := difflib.get_close_matches(folded(name), absent, n=1, cutoff=0.75):
            raise UserError(
                f"{place}: unknown key `{name}`. Did you mean `{close[0]}`? If not, list it in "
                "`columns.ignore`."
            )
        self.unused.setdefault(name, place)


def _with_conversation(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Split `messages`, or a goal that is a chat prompt as in TRL's datasets, at the last user message."""
    if isinstance(fields.get("goal"), list) and "messages" not in fields:
        fields["messages"] = fields.pop("goal")
    if "messages" not in fields:
        return fields | {"goal": FROM_RESET} if fields.get("goal") == "" and "setup" in fields else fields
    messages = fields["messages"]
    if isinstance(messages, list) and messages[-1:] == [{"role": USER, "content": ""}]:
        messages = [*messages[:-1], {"role": USER, "content": FROM_RESET}]
    if "goal" in fields and isinstance(messages, list):
        messages = [*messages, {"role": USER, "content": str(fields["goal"])}]
    try:
        turn = last_turn(read_whole({"messages": messages}))
    except ValueError as error:
        raise UserError(f"{place}: `messages` cannot be read: {error}. Write OpenAI chat messages.") from None
    if len(turn.messages) > turn.opening + 1:
        raise UserError(
            f"{place}: `messages` goes on after the user's last message. End it there, or bring a whole "
            "log in with `misstep import`."
        )
    return {"system": turn.system} | fields | {"goal": turn.task.goal, "messages": turn.context}


def _read(key: str, value: Any) -> Any:
    if key == "answer":
        return typed(str(value) if isinstance(value, Padded) else value)
    if key in ("goal", "id", "system", "user"):
        return value
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = parsed if (parsed := literal(value.strip())) is not UNREAD else value
    if key == "solution" and isinstance(value, list):
        return [_call(step) for step in value]
    if key in ("tags", "tools") and isinstance(value, str | int):
        return [name.strip() for name in re.split(r"[,;|\n]", str(value)) if name.strip()]
    if key == "followups" and isinstance(value, list):
        return [{folded(k): v for k, v in t.items()} if isinstance(t, dict) else t for t in value]
    return value


def _call(step: Any) -> Any:
    """Turn a call as chat APIs write it into plan syntax."""
    call = step.get("function", step) if isinstance(step, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return step
    arguments: Any = next((call[key] for key in ("arguments", "input", "args") if key in call), {})
    arguments = literal(arguments) if isinstance(arguments, str) else arguments
    return str(Call(0, call["name"], kwargs=as_data(arguments))) if isinstance(arguments, dict) else step

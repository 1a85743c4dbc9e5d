"""WorkBench for stock TRL's `environment_factory`, with the results that misstep shows."""

import copy
from typing import Any

from trl.chat_template_utils import qwen3_template
from workloads import ROOT

from misstep import plugins
from misstep.core.values import as_data
from misstep.render.shortening import shorten_result
from misstep.types.episode import PLANNER, Turn
from misstep.types.messages import ASSISTANT, Message, ToolCall

COMPLETION_TOKENS = 2048
"""TRL's limit covers a whole episode, with its results."""
STOP = "0 " * COMPLETION_TOKENS
"""misstep's first attempt ends at an error. TRL ends an episode at a result that does not fit."""


def environment(names: list[str], limit: int | None) -> type:
    """Return a class with a method for each tool."""
    office = plugins.load(f"{ROOT}/rollouts/workbench.py:Office", "env")

    def reset(self: Any, **_: Any) -> None:
        self._office = office()
        self._office.reset()

    def method(name: str) -> Any:
        def call(self: Any, **arguments: Any) -> str:
            try:
                return shorten_result(as_data(getattr(self._office, name).func(**arguments)), limit)
            except Exception:
                return STOP

        call.__name__ = name
        return call

    return type("Office", (), {"reset": reset} | {name: method(name) for name in names})


def response_template() -> dict[str, Any]:
    """TRL has no parser for Granite, whose calls are written as Qwen's are."""
    template = copy.deepcopy(qwen3_template)
    template["start_anchor"] = "<|start_of_role|>assistant<|end_of_role|>"
    template["fields"]["content"]["close_pattern"] = r"<\|end_of_text\|>\s*"
    return template


def turns_in(completion: list[dict[str, Any]]) -> list[Turn]:
    """Return an episode's replies as a script for misstep's grader. It ends in words."""
    messages = [
        Message(
            ASSISTANT,
            entry.get("content") or "",
            [_call(call.get("function")) for call in entry.get("tool_calls") or ()],
        )
        for entry in [*completion, {"role": ASSISTANT}]
        if entry["role"] == ASSISTANT
    ]
    return [
        Turn(role=PLANNER, text=message.text, message=message, continues=index > 0)
        for index, message in enumerate(messages)
    ]


def _call(function: dict[str, Any]) -> ToolCall:
    return ToolCall("", function.get("name", ""), function.get("arguments") or {})

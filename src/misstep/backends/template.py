"""Writing a conversation with tools as token ids, through the model's own chat template.

The template writes only the opening and the stretches between the assistant's messages, and each of those
keeps its sampled ids. So the sequence only grows, even where a template would rewrite earlier turns.
"""

import json
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from misstep.backends import call_syntax
from misstep.render.native import chat_prompt, system_and_tools, tool_schema
from misstep.types.episode import Prompt
from misstep.types.messages import ASSISTANT, SYSTEM, TOOL, USER, Message
from misstep.types.tools import Tool

MARK = "probe_mark"
ASKED = {"role": USER, "content": "Begin."}


class ToolTemplate:
    def __init__(self, tokenizer: Any, render: Callable[..., str], control: re.Pattern[str]) -> None:
        """Probe the template.

        Raise ValueError, with the reason, if it cannot hold tools, calls and results.
        """
        self._tokenizer, self._render = tokenizer, render
        self._segment = lru_cache(maxsize=4096)(self._encode_segment)
        try:
            after = render([ASKED, {"role": ASSISTANT, "content": MARK}], prompts=False).partition(MARK)[2]
            self._end = ending[0] if (ending := control.search(after)) else tokenizer.eos_token
            schema = tool_schema(Tool(name=MARK, parameters={"type": "object", "properties": {}}), "full")
            result = Message(TOOL, name=call_syntax.NAME, result=f"{MARK}_result")
            prompt = chat_prompt("", [schema], [Message(USER, "Begin."), call_syntax.PROBE, result], None)
            if MARK not in render([ASKED], [schema]):
                raise ValueError("its chat template has no place for tools")
            if result.result not in self._bridge([*prompt[-2:], ASKED]):
                raise ValueError("its chat template leaves out tool calls or their results")
            parse = call_syntax.parser_for(self._reply(prompt[-2]), tokenizer)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"its chat template refuses tool calls ({error})") from None
        if parse is None:
            raise ValueError("neither misstep nor TRL can read its syntax for tool calls")
        self.parse = parse
        self.end_id: int = tokenizer.convert_tokens_to_ids(self._end)

    def encode(self, prompt: Prompt, stop_ids: Collection[int]) -> list[int]:
        starts = [place for place, entry in enumerate(prompt) if entry["role"] == ASSISTANT]
        ids = list(self._segment(json.dumps(prompt[: min(starts, default=None)])))
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            entry = prompt[start]
            if sampled := entry.get("ids"):
                ids += sampled[:-1] if sampled[-1] in stop_ids else sampled
            else:
                ids += self._tokens(entry["sampled"] if "sampled" in entry else self._reply(entry))
            calls = {key: entry[key] for key in ("role", "tool_calls") if key in entry}
            ids += self._segment(json.dumps([calls, *prompt[start + 1 : end]]))
        return ids

    def encode_reply(self, entry: dict[str, Any]) -> list[int]:
        return [*self._tokens(self._reply(entry)), self.end_id]

    def _encode_segment(self, key: str) -> list[int]:
        first, *rest = entries = json.loads(key)
        if first["role"] == ASSISTANT:
            return self._tokens(self._bridge(entries))
        text, tools = system_and_tools(first)
        system = [{"role": SYSTEM, "content": text}] if text else []
        opening = rest or [{"role": USER, "content": ""}]  # The assistant may have spoken first.
        return self._tokens(self._render([*system, *opening], tools))

    def _bridge(self, entries: Prompt) -> str:
        """Return the text from the end of an assistant's message to the start of its next."""
        assistant, *following = entries
        marked = [
            call | {"function": call["function"] | {"arguments": {"mark": MARK}}}
            for call in assistant.get("tool_calls", [])[:1]  # Llama 3 refuses more than one.
        ]
        stub = {"role": ASSISTANT, "content": "" if marked else MARK} | (
            {"tool_calls": marked} if marked else {}
        )
        _, end, rest = self._render([ASKED, stub, *following]).partition(MARK)[2].partition(self._end)
        return end + rest

    def _reply(self, entry: dict[str, Any]) -> str:
        """Return an assistant's message as the model would write it, without its last token."""
        try:
            whole = self._render([ASKED, entry], prompts=False)
        except TemplateError:
            if len(calls := entry.get("tool_calls", [])) < 2:
                raise
            return "\n".join(self._reply(entry | {"tool_calls": [call]}) for call in calls)
        pairs = zip(self._render([ASKED]), whole, strict=False)
        start = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return whole[start:].partition(self._end)[0]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

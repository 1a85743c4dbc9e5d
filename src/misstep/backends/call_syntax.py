"""Reading the tool calls in a reply, in whichever syntax the model's chat template writes them."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from misstep.core.values import as_data
from misstep.types.messages import ASSISTANT, USER, Message, ToolCall

NAME, ARGUMENT, VALUE = "probe_tool", "probe_argument", "probe_value"
PROBE = Message(ASSISTANT, calls=[ToolCall("", NAME, {ARGUMENT: VALUE})])
SEPARATOR = re.compile(r"[\s,;]*")
BARE_CALL = re.compile(r'(?=\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")')
DECODER = json.JSONDecoder(strict=False, parse_constant=str)


def parser_for(sample: str, tokenizer: Any) -> "JsonCalls | TrlCalls | None":
    """Choose a parser that reads `sample`, which is how the template writes `PROBE`.

    A parser takes a reply and the tools' schemas. A malformed call becomes a call with no name.
    """
    for kind in (JsonCalls, TrlCalls):
        with suppress(ValueError):
            parser = kind.like(sample, tokenizer)
            if parser(sample, []).calls == PROBE.calls:
                return parser
    return None


@dataclass(frozen=True)
class JsonCalls:
    """This reads calls as JSON objects between any markers (Granite, Qwen, Llama 3, SmolLM3, Mistral)."""

    opener: str
    closer: str

    @classmethod
    def like(cls, sample: str, tokenizer: Any) -> "JsonCalls":
        _, end = DECODER.raw_decode(sample, start := sample.index("{"))
        return cls(sample[:start].strip(), sample[end:].strip())

    def __call__(self, text: str, tools: list[dict[str, Any]]) -> Message:
        opening = re.compile(re.escape(self.opener)) if self.opener else BARE_CALL
        words: list[str] = []
        calls: list[ToolCall] = []
        while match := opening.search(text):
            words.append(text[: match.start()].strip())
            read, text = _leading_calls(text[match.end() :])
            if not read or text.startswith("{"):
                unread, _, text = text.partition(self.closer) if self.closer else (text, "", "")
                read.append(ToolCall("", "", unread.strip()))
            calls, text = calls + read, text.removeprefix(self.closer)
        return Message(ASSISTANT, "\n".join(filter(None, [*words, text.strip()])), calls)


@dataclass(frozen=True)
class TrlCalls:
    """This reads the other syntaxes that TRL has a parser for, such as Qwen 3.5's XML and LFM2's Python."""

    tokenizer: Any
    opener: str
    prefix: list[int]

    @classmethod
    def like(cls, sample: str, tokenizer: Any) -> "TrlCalls":
        from trl.chat_template_utils import add_response_schema  # It takes seconds to import.

        tokenizer = add_response_schema(copy.copy(tokenizer))
        prefix = tokenizer.apply_chat_template(
            [{"role": USER, "content": "Begin."}], add_generation_prompt=True, enable_thinking=False
        )
        return cls(tokenizer, sample[: sample.index(NAME)].strip(), prefix["input_ids"])

    def __call__(self, text: str, tools: list[dict[str, Any]]) -> Message:
        from trl.chat_template_utils import parse_response

        ids = self.tokenizer.encode(text, add_special_tokens=False)
        parsed = parse_response(self.tokenizer, ids, prefix=self.prefix, tools=tools)
        calls = [_call(call["function"]) for call in parsed.get("tool_calls", [])]
        words, *chunks = text.split(self.opener)
        unread = [ToolCall("", "", chunk.strip()) for chunk in chunks[len(calls) :]]
        return Message(ASSISTANT, (words if unread else parsed["content"]).strip(), calls + unread)


def _leading_calls(text: str) -> tuple[list[ToolCall], str]:
    calls: list[ToolCall] = []
    while (text := SEPARATOR.sub("", text, count=1)).startswith("{"):
        try:
            value, end = DECODER.raw_decode(text)
            calls.append(_call(value))
        except (ValueError, RecursionError):
            break
        text = text[end:]
    return calls, text


def _call(value: dict[str, Any]) -> ToolCall:
    arguments = value.get("arguments") or value.get("parameters") or value.get("args") or {}
    arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(value.get("name"), str) and isinstance(arguments, dict)):
        raise ValueError
    return ToolCall("", as_data(value["name"]), as_data(arguments))

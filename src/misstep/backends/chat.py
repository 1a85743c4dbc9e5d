"""Between messages and token ids."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from misstep.backends.template import ToolTemplate
from misstep.render.native import assistant_entry
from misstep.types.episode import Prompt, is_native
from misstep.types.messages import Message

FIXED_DATE = "{% macro strftime_now(form) %}26 Jul 2024{% endmacro %}"
"""This macro hides today's date from a template, so that a prompt is the same in training and in serving."""
PROBE = [{"role": "system", "content": "first-probe"}, {"role": "user", "content": "second-probe"}]


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = {tokenizer.eos_token_id, *stop_ids}
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        control = sorted((text for text in added if len(text.strip()) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")
        try:
            self._keeps_system = "first-probe" in self._render(PROBE)
        except TemplateError:
            self._keeps_system = False
        self._encode = lru_cache(maxsize=1024)(self._encode_pair)

    @cached_property
    def template(self) -> ToolTemplate:
        """Return the native format's template. Raise ValueError, with the reason, if the model has none."""
        if not self.tokenizer.chat_template:
            raise ValueError("it has no chat template")
        template = ToolTemplate(self.tokenizer, self._render, self._control)
        self.stop_ids.add(template.end_id)
        return template

    def encode(self, prompt: Prompt) -> list[int]:
        if is_native(prompt):
            return self.template.encode(prompt, self.stop_ids)
        return list(self._encode(*(message["content"] for message in prompt)))

    def encode_reply(self, reply: str | Message) -> list[int]:
        """Return the ids that the model should write for a text or a native message, with the last token."""
        if isinstance(reply, Message):
            return self.template.encode_reply(assistant_entry(reply))
        ids = self.tokenizer.encode(self._defused(reply), add_special_tokens=False)
        return [*ids, self.tokenizer.eos_token_id]

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode([list(ids)])[0]

    def ends(self, ids: Sequence[int]) -> list[int]:
        """Return where each token ends in the text. Prefixes are decoded, as a token may be half a letter."""
        prefixes = self._decode([list(ids[: count + 1]) for count in range(len(ids))])
        return list(accumulate(map(len, prefixes), max))

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        kept = [[token for token in ids if token not in self.stop_ids] for ids in sequences]
        return self.tokenizer.backend_tokenizer.decode_batch(kept, skip_special_tokens=False)

    def _encode_pair(self, system: str, user: str) -> list[int]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        if not self._keeps_system:
            messages = [{"role": "user", "content": f"{system}\n\n{user}"}]
        return self.tokenizer.encode(self._render(messages), add_special_tokens=False, verbose=False)

    def _render(self, messages: Prompt, tools: list[Any] | None = None, prompts: bool = True) -> str:
        """Render messages as text. With `prompts`, the text ends where the assistant's reply begins."""
        messages = self._defused(messages)
        if not self.tokenizer.chat_template:
            return "".join(f"{message['content']}\n\n" for message in messages)
        return self.tokenizer.apply_chat_template(
            messages,
            tools=self._defused(tools) or None,
            chat_template=FIXED_DATE + self.tokenizer.get_chat_template(tools=tools or None),
            tokenize=False,
            add_generation_prompt=prompts,
            enable_thinking=False,
        )

    def _defused(self, value: Any) -> Any:
        """Break up control tokens in a goal, a schema or a tool's output, so that they stay text."""
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        if isinstance(value, str):
            return self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value)
        return value

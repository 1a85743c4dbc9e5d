"""Between messages and token ids."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from misstep.types.episode import Prompt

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

    def encode(self, prompt: Prompt) -> list[int]:
        return list(self._encode(*(message["content"] for message in prompt)))

    def encode_reply(self, text: str) -> list[int]:
        """The ids that the model should write for `text`, end-of-text included."""
        ids = self.tokenizer.encode(self._defuse(text), add_special_tokens=False)
        return [*ids, self.tokenizer.eos_token_id]

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode([list(ids)])[0]

    def ends(self, ids: Sequence[int]) -> list[int]:
        """Where each token ends in the text. Prefixes are decoded, since a token may be half a letter."""
        prefixes = self._decode([list(ids[: count + 1]) for count in range(len(ids))])
        return list(accumulate(map(len, prefixes), max))

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        kept = [[token for token in ids if token not in self.stop_ids] for ids in sequences]
        return self.tokenizer.backend_tokenizer.decode_batch(kept, skip_special_tokens=False)

    def _encode_pair(self, system: str, user: str) -> list[int]:
        system, user = self._defuse(system), self._defuse(user)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        if not self._keeps_system:
            messages = [{"role": "user", "content": f"{system}\n\n{user}"}]
        return self.tokenizer.encode(self._render(messages), add_special_tokens=False, verbose=False)

    def _render(self, messages: Prompt) -> str:
        if not self.tokenizer.chat_template:
            return "".join(f"{message['content']}\n\n" for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _defuse(self, text: str) -> str:
        """Break up control tokens that arrive in a goal or a tool's output, so that they stay text."""
        return self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

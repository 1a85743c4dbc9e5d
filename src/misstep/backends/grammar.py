"""Holding a completion to a regular expression, with llguidance."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from misstep.backends.model import Model
from misstep.core.extras import require

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    def __init__(self, model: Model) -> None:
        self._model = model

    def matcher(self, pattern: str) -> "LLMatcher":
        """Return a matcher for one completion. Feed it each token that is sampled."""
        require("constrained")
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_regex(pattern), log_level=0)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        import llguidance.hf

        tokenizer = self._model.chat.tokenizer
        rows = self._model.base.get_output_embeddings().weight.shape[0]
        return llguidance.hf.from_tokenizer(tokenizer, max(rows, len(tokenizer)))


def forbid(logits: Tensor, matcher: "LLMatcher") -> None:
    """Rule out, in place, the tokens that cannot come next."""
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, float("-inf"))

"""Holding a completion to a regular expression or a JSON schema, with llguidance."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from misstep.backends.model import Model
from misstep.core.errors import UserError
from misstep.core.extras import require
from misstep.core.values import one_line, shorten
from misstep.types.protocols import Pattern

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    def __init__(self, model: Model) -> None:
        self._model = model

    def matcher(self, pattern: Pattern) -> "LLMatcher":
        """Return a matcher for one completion. Feed it each token that is sampled."""
        require("constrained")
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, _grammar(pattern), log_level=0)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        import llguidance.hf

        tokenizer = self._model.chat.tokenizer
        rows = self._model.base.get_output_embeddings().weight.shape[0]
        return llguidance.hf.from_tokenizer(tokenizer, max(rows, len(tokenizer)))


def check_pattern(pattern: Pattern) -> None:
    require("constrained")
    from llguidance import LLMatcher

    if problem := LLMatcher.validate_grammar(_grammar(pattern)):
        raise UserError(f"This schema is not supported ({shorten(one_line(problem), 200)}). Simplify it.")


def _grammar(pattern: Pattern) -> str:
    from llguidance import LLMatcher

    if isinstance(pattern, str):
        return LLMatcher.grammar_from_regex(pattern)
    # Left free, a small model may write spaces without end.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return LLMatcher.grammar_from_json_schema(
        pattern, overrides=spacing | {"coerce_one_of": True, "lenient": True}
    )


def forbid(logits: Tensor, matcher: "LLMatcher") -> None:
    """Rule out, in place, the tokens that cannot come next."""
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, float("-inf"))

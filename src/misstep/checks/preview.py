"""The prompt that the planner will see, without loading the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from misstep.agents.spec import RolloutSpec
from misstep.backends.endpoints import CHARS_PER_TOKEN
from misstep.config.schema import Config
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Prompt, Turn
from misstep.types.protocols import Boundless, Request, Unavailable


class _Listener(Boundless):
    prompt: Prompt | None = None

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        self.prompt = requests[0].prompt
        raise Unavailable("only listening")


def preview(runner: RolloutRunner) -> dict[str, Any]:
    """For the first training task. `tokens` leaves out the few that the chat template adds."""
    listener, task = _Listener(), runner.splits.train[0]
    runner.run([RolloutSpec(task, max_turns=1)], {"planner": listener})
    text = "\n".join(message["content"] for message in listener.prompt or [])
    counted = _tokens(runner.config, text)
    return {
        "task": task.place,
        "text": text,
        "characters": len(text),
        "tokens": counted or len(text) // CHARS_PER_TOKEN,
        "estimated": counted is None,
    }


def _tokens(config: Config, text: str) -> int | None:
    """None until the model has been downloaded, since a check should not wait for that."""
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    try:
        file = Path(config.model, "tokenizer.json")
        found = (
            file
            if file.exists()
            else try_to_load_from_cache(config.model, file.name, revision=config.revision)
        )
        return len(Tokenizer.from_file(str(found)).encode(text, add_special_tokens=False))
    except Exception:  # The library raises nothing narrower.
        return None

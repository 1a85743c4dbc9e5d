"""The prompts that the planner will see, measured without loading the model's weights."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from misstep.agents.spec import RolloutSpec
from misstep.backends.endpoints import CHARS_PER_TOKEN
from misstep.backends.formats import ModelNotFound, load_chat
from misstep.core.errors import UserError
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import PLANNER, Prompt, Turn, is_native
from misstep.types.protocols import Boundless, Request, Unavailable
from misstep.types.task import Task

MEASURED = 8
"""Only this many of the longest prompts are tokenised."""


class _Listener(Boundless):
    """A stand-in policy that notes each episode's first prompt, in full or at its most compact."""

    def __init__(self) -> None:
        self.prompt: Prompt = []

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        self.prompt = requests[0].prompt
        raise Unavailable("only listening")

    def length(self, prompt: Prompt) -> int:
        return len(str(prompt))


def preview(runner: RolloutRunner) -> dict[str, Any]:
    """Show the first training task's prompt, as the chat template writes it if the model can be had."""
    task = runner.splits.train[0]
    prompt, tokens = _first_prompt(runner, task), None
    text = "\n".join(message["content"] for message in prompt)
    with suppress(ModelNotFound):
        if prompt and PLANNER in runner.local:
            chat, _ = load_chat(runner.config.model, runner.config.revision)
            tokens = len(ids := chat.encode(prompt))
            text = chat.tokenizer.decode(ids) if is_native(prompt) else text
    return {
        "task": task.place,
        "text": text,
        "characters": len(text),
        "tokens": tokens or len(text) // CHARS_PER_TOKEN,
        "estimated": tokens is None,
    }


def check_fit(runner: RolloutRunner, sizes: Sequence[tuple[int, Task]]) -> None:
    """Refuse tasks whose tools, system prompt and goal leave no room for a reply."""
    config = runner.config
    if PLANNER not in runner.local:
        return
    try:
        chat, context = load_chat(config.model, config.revision)
    except ModelNotFound:  # Loading the weights will say so.
        return
    context, reply = config.runtime.max_context or context, config.agent.max_plan_tokens
    agent = config.agent.model_copy(update={"max_prompt_tokens": 1})
    tightest = runner.with_agent(config.model_copy(update={"agent": agent}))
    for _, task in heapq.nlargest(MEASURED, sizes, key=lambda size: size[0]):
        if (prompt := _first_prompt(tightest, task)) and (
            tokens := len(chat.encode(prompt))
        ) + reply > context:
            raise UserError(
                f"{task.place}: its tools, system prompt and goal take {tokens:,} tokens, and a reply up to "
                f"{reply:,}, but the context holds {context:,}. Lower `agent.tool_detail` or "
                "`agent.max_plan_tokens`, set `agent.max_tools`, or choose a model with a longer context."
            )


def _first_prompt(runner: RolloutRunner, task: Task) -> Prompt:
    runner.run([RolloutSpec(task, max_turns=1)], {PLANNER: (listener := _Listener())})
    return listener.prompt

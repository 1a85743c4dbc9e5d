"""A scripted planner that speaks the native format, and a mailbox for it to work on."""

import json

from misstep import Task, tool
from misstep.agents.spec import RolloutSpec
from misstep.config.schema import Config
from misstep.envs.classes import Environments
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import Turn
from misstep.types.messages import ASSISTANT, Message, ToolCall
from misstep.types.settings import Format

EMAILS = {"m41": "Ana", "m52": "Ben", "m63": "Ana", "m74": "Eva"}
SOLVED = "evidence: delete: 2\nverdict: solved\nnext: finish"
FAILED = "evidence: x: missing\nverdict: failed\nstep: 1\ncause: wrong_argument\nnext: replan\nadvice: search"


class Mailbox:
    def reset(self):
        self.emails = dict(EMAILS)

    @tool(read_only=True)
    def search(self, sender: str):
        """Find a sender's emails. The newest comes last."""
        return [{"email_id": key, "sender": name} for key, name in self.emails.items() if name == sender]

    def delete(self, email_id: str):
        """Delete an email."""
        del self.emails[email_id]


def call(name, words="", /, **arguments):
    return Message(ASSISTANT, words, [ToolCall("", name, arguments)])


def together(*messages):
    return Message(ASSISTANT, calls=[made for message in messages for made in message.calls])


SEARCH, DELETE = call("search", sender="Ben"), call("delete", email_id="m52")
TASK = Task(goal="Delete Ben's email.", solution=['delete("m52")'])


class Talker:
    """Gives each reply in turn, and then keeps giving the last. A text is a reply in words."""

    def __init__(self, *replies, context=10**9, cut=False):
        self.replies, self.context, self.cut, self.prompts = list(replies), context, cut, []

    async def complete(self, requests):
        return [self._turn(request) for request in requests]

    def _turn(self, request):
        self.prompts.append(request.prompt)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        message = Message(ASSISTANT, reply) if isinstance(reply, str) else reply
        tokens = {"ids": [len(str(message)), 0], "logprobs": [-0.1] * 2, "ends": [1, 1], "prompt_tokens": 1}
        is_native = "tools" in request.prompt[0]
        return Turn(
            role=request.role,
            prompt=request.prompt,
            text=message.text,
            message=message if is_native else None,
            cut=self.cut,
            **tokens,
        )

    def fits(self, prompt, max_tokens):
        return self.length(prompt) <= self.context

    def length(self, prompt):
        return len(json.dumps(prompt))


def runner_of(factory=Mailbox, form=Format.NATIVE, checker=None, **settings):
    """It loads no model, since the format is set after the runner is made."""
    agent = {"checklist_first": False} | settings.pop("agent", {})
    config = Config(model="none", env="none", tasks="", format=Format.PLAN, agent=agent, **settings)
    runner = RolloutRunner(config)
    config.format, runner.checker = form, checker
    runner.environments = Environments(factory, 5)
    return runner


def converse(runner, planner, task=TASK, **policies):
    [episode] = runner.run([RolloutSpec(task)], {"planner": planner, **policies})
    return episode


def spoken(prompt):
    return [(entry["role"], entry["content"]) for entry in prompt[1:]]

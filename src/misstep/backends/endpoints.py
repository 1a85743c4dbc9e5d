"""The policy of a role that an OpenAI-compatible endpoint plays."""

import asyncio
import json
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from misstep.backends.formats import load_chat
from misstep.backends.remote import Remote, Reply
from misstep.config.schema import Config, RemoteRole
from misstep.core.errors import UserError
from misstep.core.values import as_json
from misstep.data.literals import decoded
from misstep.render.briefs import asks_for_plan, briefed, plan_in
from misstep.render.native import system_and_tools
from misstep.types import probes
from misstep.types.cost import price_of
from misstep.types.episode import Prompt, Turn, is_native
from misstep.types.messages import ASSISTANT, SYSTEM, Message, ToolCall
from misstep.types.protocols import Request, Unavailable

CHARS_PER_TOKEN = 3
"""This estimate is on the low side, since the endpoint's tokenizer is not known."""

REASONING_TOKENS = 4096
BRIEF_TOKENS = 512
NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
log = logging.getLogger(__name__)


class RemotePolicy:
    is_batched = False

    def __init__(self, role: RemoteRole, config: Config) -> None:
        self._role, self._key, self._endpoint = role, f"roles.{role}", config.roles[role]
        if not self._endpoint.url:
            raise UserError(f"`{self._key}` has only logs, which cannot answer a new goal. Give it a `url`.")
        self._remote, self._base = Remote(self._endpoint, self._key), (config.model, config.revision)

    async def check(self) -> None:
        try:
            await self._remote.ask(
                [{"role": "user", "content": "Reply with the word ok."}], **self._options(8)
            )
        except Unavailable as error:
            raise UserError(f"`{self._key}`: {error}. Check its `url`, its `model` and the key.") from None

    async def check_adapter(self, probe: probes.Probe) -> None:
        """Check that the server applies the role's adapter.

        One that is not up may still come, so only warn.
        """
        try:
            turn = await self._turn(Request(self._role, probe.prompt, probes.TOKENS))
        except Unavailable as error:
            log.warning("`%s`: its adapter could not be checked, since %s.", self._key, error)
            return
        if (speaker := probe.speaker(turn.text, self._role)) != self._role:
            raise UserError(
                f"`{self._key}`: the server answers as the {speaker}, not as this bundle's {self._role}. "
                "Start it as `misstep export` said, and check the adapter that `model` or `extra_body` names."
            )

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        return list(await asyncio.gather(*map(self._turn, requests)))

    def fits(self, prompt: Prompt, max_tokens: int) -> bool:
        return self.length(prompt) + max_tokens <= self._endpoint.context

    def length(self, prompt: Prompt) -> int:
        parts = (message.get(key, "") for message in prompt for key in ("content", "tools", "tool_calls"))
        return sum(len(str(part)) for part in parts) // CHARS_PER_TOKEN

    def most_for(self, request: Request) -> float:
        """Return the most that a request can cost, if the endpoint keeps to its token limit."""
        endpoint = self._endpoint
        written = endpoint.extra_body.get("max_tokens", request.max_tokens + REASONING_TOKENS)
        read = len(as_json(request.prompt).encode()) + BRIEF_TOKENS  # No token is shorter than a byte.
        return price_of(read, written, endpoint.input_price, endpoint.output_price)

    async def _turn(self, request: Request) -> Turn:
        endpoint = self._endpoint
        prompt, options = request.prompt, self._options(request.max_tokens, request.temperature)
        names = _api_names(prompt) if is_native(prompt) else None
        if names is None:
            messages = prompt = (
                prompt
                if endpoint.trained or isinstance(request.pattern, dict)
                else briefed(request.role, prompt)
            )
        else:
            # Our own adapters must be shown the names that they were trained on.
            names = {name: name for name in names} if endpoint.trained else names
            first = prompt[0]
            system, tools = (
                system_and_tools(first) if endpoint.trained else (first["content"], first["tools"])
            )
            messages = [{"role": SYSTEM, "content": system}] if system else []
            messages += [_for_api(entry, names) for entry in prompt[1:]]
            options |= {"tools": _defused([_renamed(tool, names) for tool in tools])} if tools else {}
        if isinstance(request.pattern, dict):
            shape = {"name": "reply", "schema": request.pattern}
            options["response_format"] = {"type": "json_schema", "json_schema": shape}
        if endpoint.trained and not request.on_text:  # llama.cpp refuses these beside tools in a stream.
            options |= {"logprobs": True, "top_logprobs": 1}
        reply = await self._remote.ask(_defused(messages), request.on_text, **options)
        message = None if names is None else _message(reply, names)
        if names is None and not endpoint.trained and asks_for_plan(request.role, request.prompt):
            reply = reply._replace(text=plan_in(reply.text))
        if names and "tools" not in options:  # A server that was given no tools leaves calls in the text.
            message = load_chat(*self._base)[0].template.parse(reply.text, prompt[0]["tools"])
        # A server that reports no usage must not look free.
        read = reply.prompt_tokens or self.length(prompt)
        written = (
            reply.completion_tokens or sum(map(len, chain([reply.text], *reply.calls))) // CHARS_PER_TOKEN
        )
        return Turn(
            role=request.role,
            prompt=request.prompt,
            text=reply.text,
            message=message,
            logprobs=[logprob for logprob, _ in reply.tokens],
            ends=[end for _, end in reply.tokens],
            prompt_tokens=read,
            cut=reply.cut,
            ended=not reply.cut,
            model=endpoint.model,
            remote_tokens=written,
            price=price_of(read, written, endpoint.input_price, endpoint.output_price),
        )

    def _options(self, max_tokens: int, temperature: float = 0.0) -> dict[str, Any]:
        """Return a request's options. A hosted model may refuse a temperature, and needs room to reason."""
        extra = self._endpoint.extra_body
        if self._endpoint.trained:
            extra = {"chat_template_kwargs": {"enable_thinking": False}} | extra
            return {"max_tokens": max_tokens, "temperature": temperature, "extra_body": extra}
        limit = {} if "max_tokens" in extra else {"max_completion_tokens": max_tokens + REASONING_TOKENS}
        return limit | {"extra_body": extra}


def _defused(prompt: Prompt) -> Prompt:
    """Break up control tokens. A server would read `<|im_end|>` in a tool's output as the control token."""
    return json.loads(json.dumps(prompt).replace("<|", "< |"))


def _api_names(prompt: Prompt) -> dict[str, str]:
    """Map each tool's name to a distinct one that OpenAI accepts, which has no dots."""
    names: dict[str, str] = {}
    for number, tool in enumerate(prompt[0]["tools"]):
        plain = NOT_IN_NAMES.sub("_", name := tool["function"]["name"])[:64]
        names[name] = f"{plain[:58]}_{number}" if plain in names.values() else plain
    return names


def _renamed(holder: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    name = holder["function"]["name"]
    function = holder["function"] | {"name": names.get(name) or NOT_IN_NAMES.sub("_", name)[:64]}
    arguments = {"arguments": as_json(function["arguments"])} if "arguments" in function else {}
    return {key: holder[key] for key in ("id", "type") if key in holder} | {"function": function | arguments}


def _for_api(entry: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    message = {key: entry[key] for key in ("role", "content", "tool_call_id") if key in entry}
    calls = [_renamed(call, names) for call in entry.get("tool_calls", ())]
    return message | ({"tool_calls": calls} if calls else {})


def _message(reply: Reply, names: Mapping[str, str]) -> Message:
    tools = {sent: name for name, sent in names.items()}
    parsed = ((name, text, decoded(text)) for name, text in reply.calls)
    calls = [
        ToolCall("", tools.get(n, n), value if isinstance(value, dict) else text) for n, text, value in parsed
    ]
    return Message(ASSISTANT, reply.text, calls)


def remote_policies(config: Config) -> dict[str, RemotePolicy]:
    return {role: RemotePolicy(role, config) for role in config.roles}

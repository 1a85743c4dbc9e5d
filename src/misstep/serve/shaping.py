"""Putting an episode's outcome into the form that a client demands: JSON of a schema, or a tool call.

The work is over by then, so nothing that is asked here can make it happen again.
"""

from typing import Any

from misstep.core.errors import UserError
from misstep.core.values import as_json
from misstep.data.literals import UNREAD, literal
from misstep.envs.alignment import fits
from misstep.envs.schema import inlined
from misstep.render.log import Log
from misstep.types.episode import PLANNER, Episode
from misstep.types.messages import SYSTEM, USER
from misstep.types.protocols import Invocation, Policy, Request, Unavailable
from misstep.types.settings import AgentSettings, Format
from misstep.types.tools import Tool

TOKENS = 1024
OUTPUT_TOOL = "final_result"
"""PydanticAI names the tools that take an agent's output so."""


async def as_schema(policy: Policy, settings: AgentSettings, episode: Episode, schema: dict[str, Any]) -> Any:
    """Return the agent's answer if it fits the schema, alone or as its only field. Or ask the planner."""
    is_prose = episode.format is Format.NATIVE and isinstance(episode.answer, str)
    if (answer := episode.answer) is not None and not is_prose:
        fields = [*properties] if isinstance(properties := schema.get("properties"), dict) else []
        for value in [answer, *({name: answer} for name in fields if len(fields) == 1)]:
            if fits(value, schema):
                return value
    return await _written(policy, settings, episode, schema, "Give the result")


async def as_call(policy: Policy, settings: AgentSettings, episode: Episode, tools: list[Tool]) -> Invocation:
    if len(tools) > 1:
        menu = "\n".join(f"{tool.name}: {tool.summary}" for tool in tools)
        names = {
            "type": "object",
            "properties": {"tool": {"enum": [t.name for t in tools]}},
            "required": ["tool"],
        }
        chosen = await _written(policy, settings, episode, names, f"{menu}\nChoose the tool to call next")
        tools = [tool for tool in tools if tool.name == chosen["tool"]]
    [tool] = tools
    schema = inlined(tool.parameters) | {"type": "object", "additionalProperties": False}
    if tool.name.startswith(OUTPUT_TOOL):
        return tool.name, await as_schema(policy, settings, episode, schema)
    return tool.name, await _written(policy, settings, episode, schema, f"Give the arguments for {tool.name}")


def closing_tools(
    episode: Episode, tools: dict[str, Tool], known: dict[str, Tool], is_named: bool
) -> list[Tool]:
    """Return the tools from which to make a call that is required, when the agent wants none.

    The only tool that the bundle never learned is most likely there for the output. Any other that may change
    something is called only if the client named it, and never twice.
    """
    used = {step.tool for step in episode.steps if step.may_have_written}
    fresh = [tool for name, tool in tools.items() if name not in used]
    outputs = [tool for name, tool in tools.items() if name.startswith(OUTPUT_TOOL)]
    new = [tool for tool in fresh if tools.keys() - known.keys() == {tool.name}]
    return outputs or new or [tool for tool in fresh if tool.read_only or is_named]


async def _written(
    policy: Policy, settings: AgentSettings, episode: Episode, schema: dict[str, Any], wish: str
) -> Any:
    for goal, lines in Log(Format.PLAN, settings).forms(episode, episode.steps):
        text = "\n".join([goal, *lines, f"{wish}, as JSON that fits this schema: {as_json(schema)}"])
        system = f"{episode.system}\nReply with JSON and nothing else.".lstrip()
        if policy.fits(
            prompt := [{"role": SYSTEM, "content": system}, {"role": USER, "content": text}], TOKENS
        ):
            break
    else:
        raise UserError("The schema and the last message do not fit in the context. Shorten them.")
    [turn] = await policy.complete([Request(PLANNER, prompt, TOKENS, pattern=schema, strict=True)])
    if (value := literal(turn.text)) is UNREAD or not fits(value, schema):
        raise Unavailable("the model wrote nothing that fits the schema")
    return value

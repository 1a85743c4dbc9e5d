"""The plan format's prompts. Adapters are trained on this text, so a change to it needs a new format.

They use only system and user messages, since chat templates may drop `tools=` and tool messages silently.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from misstep.core.values import one_line
from misstep.render import sources
from misstep.render.log import Log
from misstep.types.episode import Episode, Prompt, Step
from misstep.types.reflection import Reflection
from misstep.types.tools import Tool

INSTRUCTIONS = (
    "Reply with numbered calls. $1.id uses a result. You may end with answer(value) or cannot(reason)."
)
STEPWISE = (
    "Reply with a thought, then one call. $1.id uses a result. "
    "End with answer(value), cannot(reason) or no call."
)
SOLVING = "Reply with answer(value) from the results, or cannot(reason), or nothing if no answer is needed."
THOUGHT = "thought:"


def planner_prompts(
    log: Log,
    episode: Episode,
    tools: Iterable[Tool],
    steps: Sequence[Step] = (),
    reflection: Reflection | None = None,
    lessons: Sequence[str] = (),
    instructions: str = INSTRUCTIONS,
) -> Iterator[Prompt]:
    """Yield the prompt in full, then ever more compact forms of it. The tools and the goal are never cut."""
    # What all tasks have in common comes first, where the prefix tree computes it once.
    signatures = (tool.signature(log.settings.tool_detail) for tool in tools)
    system = "\n".join([*filter(None, [episode.system]), instructions, "Tools:", *signatures])
    advice = [advice_line(reflection)] if reflection else []
    recalled = [f"lesson: {one_line(lesson)}" for lesson in lessons]
    for index, (goal, lines) in enumerate(log.forms(episode, steps if reflection or steps else None)):
        notes = sources.mismatches(goal, steps) if log.settings.trace_values else []
        if recalled and not index:  # They are the first thing to be cut.
            yield plain_prompt(system, [*recalled, goal, *lines, *notes, *advice])
        yield plain_prompt(system, [goal, *lines, *notes, *advice])


def solver_prompts(log: Log, episode: Episode) -> Iterator[Prompt]:
    """Yield prompts that hold the results and no tools."""
    system = "\n".join([*filter(None, [episode.system]), SOLVING])
    return (plain_prompt(system, [goal, *lines]) for goal, lines in log.forms(episode, episode.steps))


def router_prompts(goal: str, routes: Mapping[str, str]) -> Iterator[Prompt]:
    listed = (f"{name}: {one_line(about)}" for name, about in routes.items())
    yield plain_prompt(
        "\n".join(["Reply with only the cheapest route that will solve the goal.", *listed]), [goal]
    )


def advice_line(reflection: Reflection) -> str:
    where = f" at {reflection.step}" if reflection.step else ""
    return f"{reflection.cause or 'failed'}{where}: {reflection.advice}".strip()


def plain_prompt(system: str, lines: list[str]) -> Prompt:
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]

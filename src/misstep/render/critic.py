"""The critic's prompts, which are the same plain text in every format."""

from collections.abc import Iterator, Sequence

from misstep.core.values import one_line
from misstep.render import sources
from misstep.render.log import Log
from misstep.render.matches import items_of, lined_up, spells
from misstep.render.plan import plain_prompt
from misstep.types.episode import Episode, Prompt, Step
from misstep.types.plan import Call
from misstep.types.settings import AgentSettings

RUN, HOLD = "run", "hold"


def checklist_prompts(log: Log, episode: Episode) -> Iterator[Prompt]:
    """Yield prompts with no steps, since a small critic would copy its checklist from them."""
    return (plain_prompt(_persona(log.settings, episode), [goal]) for goal, _ in log.forms(episode, None))


def critic_prompts(
    log: Log, episode: Episode, steps: Sequence[Step], checklist: str = "", is_partial: bool = False
) -> Iterator[Prompt]:
    """Yield prompts for a review. With `is_partial`, the checklist holds only the milestones so far."""
    scope = [f"for now only: {one_line(checklist)}"] if is_partial else []
    for goal, lines in log.forms(episode, steps):
        needs = lined_up(checklist, steps, log.format)
        if log.settings.trace_values:
            needs = sources.mismatches(goal, steps) + (needs or sources.drafts(goal, steps))
        yield plain_prompt(_persona(log.settings, episode), [goal, *lines, *scope, *needs])


def change_prompts(log: Log, episode: Episode, change: Step, checklist: str = "") -> Iterator[Prompt]:
    """Yield prompts for the review of a change, with the log as it stands before that runs."""
    item = next((item for item in items_of(checklist) if spells(item, change)), "?")
    question = [
        *log.said_before(episode, change),
        f"next call: {Call(0, change.tool, kwargs=change.arguments)}",
        *([f"listed as: {item}"] if checklist else []),
        f"Is this call right? Reply only {RUN} or {HOLD}.",
    ]
    for goal, lines in log.forms(episode, [step for step in episode.steps if step.number < change.number]):
        yield plain_prompt(_persona(log.settings, episode), [goal, *lines, *question])


def _persona(settings: AgentSettings, episode: Episode) -> str:
    policy = [f"The agent's instructions:\n{episode.system}"] if episode.system else []
    return "\n".join([settings.critic_persona, *(f"- {line}" for line in settings.critic_criteria), *policy])

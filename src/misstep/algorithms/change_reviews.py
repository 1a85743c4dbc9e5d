"""Examples of the critic's review of a change, which it makes before the call runs."""

import random
from collections.abc import Sequence

from misstep.algorithms.targets import Example
from misstep.render.critic import HOLD, RUN, change_prompts
from misstep.render.log import Log
from misstep.types.episode import CRITIC, Episode, Outcome, Step, Turn
from misstep.types.messages import Status


def wrong_change(episode: Episode) -> Step | None:
    """Return a failed attempt's first change that did harm, or that was held since it would have."""
    for step in episode.steps:
        if step.status is Status.HELD or (step.outcome is Outcome.HARMFUL and step.may_have_written):
            return step
    return None


def holding(change: Step) -> Turn:
    """Return the aside with which a replay holds the change back."""
    return Turn(role=CRITIC, text=HOLD, about=change.key)


def change_reviews(
    log: Log, checklist: str, failed: Episode | None, successes: Sequence[Episode], rng: random.Random
) -> list[Example]:
    """Return the failure's wrong change, if any, and a right one from the last attempt of each success.

    The first success gives a call of the same tool if it has one, so that only the arguments decide.
    """

    def example(episode: Episode, change: Step, verdict: str) -> Example:
        return Example(next(change_prompts(log, episode, change, checklist)), verdict, is_choice=True)

    wrong = wrong_change(failed) if failed else None
    examples = [example(failed, wrong, HOLD)] if failed and wrong else []
    for success in successes:
        changes = [step for step in success.steps_of(success.attempts[-1]) if step.may_have_written]
        alike = [step for step in changes if wrong and step.tool == wrong.tool and len(examples) == 1]
        examples += [example(success, rng.choice(alike or changes), RUN)] if changes else []
    return examples

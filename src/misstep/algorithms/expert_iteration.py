"""Expert iteration: plans and reviews that the checker has confirmed, trained beside an RL step's groups."""

from collections.abc import Sequence

from misstep.algorithms.change_reviews import wrong_change
from misstep.algorithms.examples import Examples
from misstep.algorithms.solution_search import is_hopeless
from misstep.algorithms.targets import Example
from misstep.rollouts.broken import faulted_attempt
from misstep.types.episode import CRITIC, PLANNER, Episode
from misstep.types.messages import content_of
from misstep.types.task import Task

FAULTED_EVERY = 4
"""Where the config has faults, one of this many failures is the working plan meeting one."""


def expert_samples(
    groups: Sequence[list[Episode]], solutions: Sequence[Task | None], examples: Examples, key: str
) -> dict[str, list[Example]]:
    """Return each role's expert samples, given the first attempts at each task and any solution to it."""
    planner: list[Example] = []
    critic: list[Example] = []
    room, has_critic = examples.runner.config.train.failure_lessons, CRITIC in examples.runner.roles
    for index, (solved, group) in enumerate(zip(solutions, groups, strict=True)):
        if not group:
            continue
        task = solved or group[0].task
        planner += _unmastered(examples.plan(solved), group) if solved else []
        planner += next(filter(None, map(examples.recovery, sorted(group, key=lambda e: len(e.steps)))), [])
        # A checklist costs a fifth of a review, and every verdict rests on one.
        critic += examples.checklist(task) if has_critic else []
        # With only a verdict and no success, nothing says what was wrong.
        has_room = room and not examples.has_only_verdict(task)
        planted = examples.planted(solved, f"{key}/{index}") if has_room and solved else None
        if has_room and (failed := planted or examples.first_failure(task, group)):
            room -= 1
            if solved and room % FAULTED_EVERY == 0:
                failed = faulted_attempt(examples.runner, solved, f"{key}/{index}") or failed
            planner += examples.repair(task, failed) if solved or is_hopeless(failed) else []
            if has_critic:
                critic += (
                    examples.pair(solved, failed, f"{key}/{index}") if solved else examples.reviews(failed)
                )
        elif failed := next(filter(is_hopeless, group), None):  # Those are too few to pass one over.
            planner += examples.repair(group[0].task, failed)
            critic += examples.reviews(failed) if has_critic else []
        elif has_critic and not examples.settings.checklist_first:  # It has to learn to read the log.
            critic += examples.graded(task, group, f"{key}/{index}")
        elif solved:
            harmful = (episode for episode in group if not episode.success and wrong_change(episode))
            critic += examples.changes(solved, next(harmful, None), f"{key}/{index}")
    return {PLANNER: planner, CRITIC: critic}


def _unmastered(taught: list[Example], group: Sequence[Episode]) -> list[Example]:
    """Leave out the opening turns that every attempt wrote too. The same call elsewhere shows nothing."""
    attempts = [[content_of(turn.text, turn.message) for turn in episode.first_turns] for episode in group]
    for index, example in enumerate(taught):
        if any(turns[index : index + 1] != [content_of(example.text, example.message)] for turns in attempts):
            return taught[index:]
    return []

"""Expert iteration: plans and reviews that the checker has confirmed, trained beside an RL step's groups.

A group teaches only what some sample did, and a small planner often never calls the right tool. Told which
milestones are missing, it mostly does. What it then wrote is taught without the hint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from misstep.agents.spec import RolloutSpec, Run, scripted
from misstep.algorithms.examples import Examples, hinting_at
from misstep.algorithms.splice import met_by
from misstep.algorithms.targets import Example, content_of
from misstep.rollouts.broken import faulted_attempt
from misstep.types.episode import CRITIC, PLANNER, Episode
from misstep.types.reflection import Next

HINTED_ROUNDS = ((0.0,), (1.0,) * 4)
"""Each round makes a try at each of its temperatures. Only unsolved tasks go on to the next."""
FAULTED_EVERY = 4
"""Where the config has faults, one of this many failures is the working plan meeting one."""


@dataclass
class ExpertSamples:
    examples: dict[str, list[Example]] = field(default_factory=lambda: {PLANNER: [], CRITIC: []})
    guided: float | None = None
    """This is the share of tasks for which a working plan was known or found."""


def expert_samples(
    groups: Sequence[list[Episode]], examples: Examples, run_warm: Run, key: str
) -> ExpertSamples:
    """Return an RL step's expert samples, given the first attempts at each task in `groups`.

    Hints go to the warm start's frozen planner. The one being trained would solve just the tasks that suit
    its present habits, and be taught those habits again.
    """
    groups = [group for group in groups if group]
    tasks = [group[0].task for group in groups]
    solutions = [
        examples.teachable(t) or examples.solved_by(t, group) for t, group in zip(tasks, groups, strict=True)
    ]
    tried = [list(group) for group in groups]
    for temperatures in HINTED_ROUNDS:
        left = [index for index, solved in enumerate(solutions) if not solved]
        specs = [_hinted(tried[index], examples, temperatures, f"{key}/hint {index}") for index in left]
        episodes = run_warm([spec for tries in specs for spec in tries])
        for index, tries in zip(left, specs, strict=True):
            tried[index] += [episode for episode in episodes if episode.id in {spec.key for spec in tries}]
            solutions[index] = examples.solved_by(tasks[index], tried[index])

    samples = ExpertSamples(guided=sum(map(bool, solutions)) / len(solutions) if solutions else None)
    planner, critic = samples.examples[PLANNER], samples.examples[CRITIC]
    room = examples.runner.config.train.failure_lessons
    for index, (task, solved, group) in enumerate(zip(tasks, solutions, groups, strict=True)):
        if solved:
            mastered = set.intersection(*({content_of(t.text, t.message) for t in e.turns} for e in group))
            planner += [e for e in examples.plan(solved) if content_of(e.text, e.message) not in mastered]
        # A checklist costs a fifth of a review, and every verdict rests on one.
        if CRITIC in examples.runner.roles:
            critic += examples.checklist(task)
        planted = examples.planted(solved, f"{key}/{index}") if room and solved else None
        if room and (failed := planted or examples.first_failure(solved or task, group)):
            room -= 1
            if solved and room % FAULTED_EVERY == 0:
                failed = faulted_attempt(examples.runner, solved, f"{key}/{index}") or failed
            planner += examples.repair(solved or task, failed) if solved or _is_hopeless(failed) else []
            if CRITIC in examples.runner.roles:
                critic += (
                    examples.pair(solved, failed, f"{key}/{index}") if solved else examples.reviews(failed)
                )
        elif failed := next(filter(_is_hopeless, group), None):  # Those are too few to pass one over.
            planner += examples.repair(task, failed)
            critic += examples.reviews(failed) if CRITIC in examples.runner.roles else []
    return samples


def _is_hopeless(episode: Episode) -> bool:
    """Return whether the first attempt showed that the task cannot be done."""
    truth = episode.attempts[0].truth
    return bool(truth and truth.next is Next.GIVE_UP)


def _hinted(
    tried: list[Episode], examples: Examples, temperatures: Sequence[float], key: str
) -> list[RolloutSpec]:
    """Return specs hinted at the milestones that no episode has met yet, or else at them all."""
    task = tried[0].task
    hint = examples.hint(task) if task.solution is None else None  # Or it would name the ids to be found.
    if hint is None or hint.is_solved:
        return []
    if hint.next is Next.GIVE_UP:
        return [replace(scripted(task, examples.refusal), key=key)]
    names, met = [entry.item for entry in hint.evidence], met_by(tried)
    hint = hinting_at(hint, [name for name in names if name not in met] or names)
    return [
        RolloutSpec(task, f"{key}/{i}", heat, max_turns=1, hint=hint) for i, heat in enumerate(temperatures)
    ]

"""Finding a solution to a task that no sampled attempt solved.

GRPO learns only from steps that some sample takes. Where none takes the right one, the planner is given
its own best start and the true reflection, whose advice names the unmet milestones, and asked to go on.
What then works is cut down to one clean plan, checked, and taught as a first attempt with no hint.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from misstep.core.episode import Episode, Outcome, Step
from misstep.core.plan import parse_plan, render_plan, renumber
from misstep.core.reflection import Cause, Next
from misstep.core.tools import CANNOT
from misstep.rollouts.agent import Job, scripted

Run = Callable[[Sequence[Job]], list[Episode]]


def find_solutions(
    groups: Sequence[Sequence[Episode]], samples: int, temperature: float, run: Run
) -> list[Episode]:
    """For as many of the groups as it can, an episode that solves the task in one attempt."""
    best = [max(group, key=_progress) for group in groups]
    starts = run([scripted(episode.task, plan_of(_sound_start(episode))) for episode in best])
    plans: list[Job] = []
    hinted: list[Job] = []
    for episode, start in zip(best, starts, strict=True):
        truth = start.attempts[0].truth if start.attempts and not start.excluded else None
        if truth and truth.next is Next.FINISH:  # It had only gone on too long.
            plans.append(scripted(start.task, start.turns[0].text))
        elif truth and truth.next is Next.GIVE_UP:
            plans.append(scripted(start.task, f'1. {CANNOT}("no tool for that")'))
        elif truth:
            advice = truth.model_copy(update={"cause": Cause.MISSING_STEP})
            script = scripted(start.task, start.turns[0].text, str(advice)).script
            hinted += [
                Job(start.task, f"{episode.id}/hint/{n}", temperature, script, 3) for n in range(samples)
            ]
    plans += [scripted(e.task, plan_of(_sound_start(e))) for e in run(hinted) if len(e.attempts) == 2]
    # Run as one attempt, each step is judged by what it does for the whole plan.
    whole = {episode.task.fingerprint: episode for episode in reversed(run(plans)) if _solved(episode)}
    clean = run([scripted(episode.task, plan_of(useful_steps(episode))) for episode in whole.values()])
    return [episode for episode in clean if _solved(episode)]


def useful_steps(episode: Episode) -> list[Step]:
    return [step for step in episode.steps if step.outcome is Outcome.PROGRESS]


def plan_of(steps: Sequence[Step]) -> str:
    return render_plan(renumber([call for step in steps for call in parse_plan(step.call, step.number)], 1))


def _sound_start(episode: Episode) -> list[Step]:
    """The steps before the first wrong one, so that there is nothing to undo."""
    return list(
        takewhile(lambda step: step.ok and not (step.outcome and step.outcome.is_wrong), episode.steps)
    )


def _progress(episode: Episode) -> tuple[int, int]:
    start = _sound_start(episode)
    return sum(step.outcome is Outcome.PROGRESS for step in start), len(start)


def _solved(episode: Episode) -> bool:
    return bool(episode.success and not episode.excluded)

"""Solutions for the goals whose logs all failed, from edits of those logs and of similar goals' solutions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from misstep.agents.spec import scripted
from misstep.algorithms.argument_edits import reargued_plans, usual_values
from misstep.algorithms.edits import edited_plans
from misstep.algorithms.examples import Examples
from misstep.algorithms.lookups import borrowed_plans
from misstep.algorithms.pruning import taught_from
from misstep.algorithms.solution_search import SolutionSearch
from misstep.algorithms.splice import worked
from misstep.data.logs.tasks import what_worked
from misstep.types.episode import Episode
from misstep.types.plan import Plan, render_plan, solution_plan
from misstep.types.task import Task

MOST_GOALS = 1000
RECOMBINED, REARGUED = 16, (32, 8)
"""A goal gets this many edits of each kind. A later round tries the values that the one before found."""
ALIKE = 0.5
"""A goal that needs no change passes with any look-ups, so it borrows only from one this much like it."""


def mended(examples: Examples, failed: Sequence[tuple[Task, list[Episode]]]) -> list[Task]:
    """Return those of the tasks that got a solution. Each comes with its stored episodes."""
    runner, solved = examples.runner, []
    most = runner.config.train.max_edits
    waiting: list[tuple[list[Episode], set[str]]] = []
    for replays in islice(filter(None, (_replayed(examples, *entry) for entry in failed)), MOST_GOALS):
        task, may_edit = replays[0].task, SolutionSearch(examples).may_edit(replays)
        passing = (taught_from(examples, task, worked(episode)) for episode in replays if episode.success)
        edits = islice(edited_plans(replays), min(most, RECOMBINED) * may_edit)
        if found := next(filter(None, passing), None) or _first_taught(examples, task, edits):
            solved.append(found)
        elif may_edit:
            waiting.append((replays, set()))
    for count in REARGUED:
        usual, left = usual_values([*examples.solved, *solved], runner.environments.studied), []
        known = [(task, solution_plan(task)) for task in [*solved, *examples.solved][:MOST_GOALS]]
        for replays, tried in waiting:
            borrowed = filter(None, borrowed_plans(replays[0].task, known, ALIKE))
            edits = islice(_new(chain(borrowed, reargued_plans(replays, usual)), tried), min(most, count))
            if found := _first_taught(examples, replays[0].task, edits):
                solved.append(found)
            else:
                left.append((replays, tried))
        waiting = left
    return solved


def _replayed(examples: Examples, task: Task, episodes: list[Episode]) -> list[Episode]:
    runner, bare = examples.runner, task.model_copy(update={"solution": None, "reply": ""})
    plans = dict.fromkeys(render_plan(what_worked(e)) for e in episodes if e.origin and e.steps)
    if not (plans and runner.config.train.max_edits and (task.solution is None or runner.checker)):
        return []
    return [e for e in runner.run([scripted(bare, plan) for plan in plans], {}) if not e.excluded]


def _first_taught(examples: Examples, task: Task, plans: Iterable[Plan]) -> Task | None:
    plan = examples.runner.first_passing(task, plans)
    return None if plan is None else taught_from(examples, task, plan)


def _new(plans: Iterable[Plan], tried: set[str]) -> Iterator[Plan]:
    for plan in plans:
        if (text := render_plan(plan)) not in tried:
            tried.add(text)
            yield plan

"""Finding a success for a task that has no solution, and labelling its group's steps by that success.

A group teaches only what some sample did, and a small planner often never calls the right tool. Given a hint,
it mostly does. Whatever is found counts only once the checker has passed it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice

from pydantic import BaseModel

from misstep.agents.spec import RolloutSpec, Run, scripted
from misstep.algorithms.argument_edits import reargued_plans
from misstep.algorithms.detours import straightened
from misstep.algorithms.edits import edited_plans
from misstep.algorithms.examples import Examples, hinting_at, telling_failure
from misstep.algorithms.forks import forks_of
from misstep.algorithms.lookups import with_lookups
from misstep.algorithms.splice import met_by
from misstep.algorithms.teacher import Teacher
from misstep.core.keys import keyed_random
from misstep.rollouts.broken import tools_of
from misstep.types.episode import Episode
from misstep.types.plan import render_plan
from misstep.types.reflection import Next
from misstep.types.task import Task

FORK_ROUNDS, FORK_SAMPLES = 3, 2
"""Each round of forks builds on the rounds before it."""
HINTED_ROUNDS = ((0.0,), (1.0,) * 4)
"""Each round makes a try at each of its temperatures. Only unsolved tasks go on to the next."""
HINTED_TOOLS = 8
"""Where no milestones can be hinted at, up to this many tools are, one to a try."""
Tries = Callable[[list[Episode], str], list[RolloutSpec]]


class Found(BaseModel):
    solution: list[str]
    reply: str = ""


@dataclass
class SolutionSearch:
    examples: Examples
    run_warm: Run | None = None
    """This plays the warm start's frozen planner. Without it, there are no forks and no hints.

    The planner in training would solve just the tasks that suit its habits, and be taught those again.
    """
    found: dict[str, Found] = field(default_factory=dict)
    """This maps a task's fingerprint to its latest success, for when a later group has none."""
    teacher: Teacher | None = None
    rollouts: int = 0
    """This counts the rollouts that the search has sampled."""

    def solutions(self, groups: Sequence[list[Episode]], key: str) -> list[Task | None]:
        """Return each group's task with a solution, where one is known or can be found."""
        tried = [list(group) for group in groups]
        solutions = [self._among(episodes) if episodes else None for episodes in tried]
        if self.teacher:
            solutions = self._taught(self.teacher, tried, solutions, key)
        rounds: list[tuple[str, Tries, Callable[[list[Episode]], Task | None]]] = [
            *((f"fork {number}", self._forked, self._in_success) for number in range(FORK_ROUNDS)),
            *(("hint", partial(self._hinted, number), self._among) for number in range(len(HINTED_ROUNDS))),
        ]
        for name, specs_for, solution_in in rounds if self.run_warm else ():
            assert self.run_warm
            left = [index for index, solved in enumerate(solutions) if tried[index] and not solved]
            specs = [specs_for(tried[index], f"{key}/{name} {index}") for index in left]
            played = {e.id: e for e in self.run_warm([spec for tries in specs for spec in tries])}
            self.rollouts += len(played)
            for index, tries in zip(left, specs, strict=True):
                tried[index] += [played[spec.key] for spec in tries if spec.key in played]
                solutions[index] = solution_in(tried[index]) if tries else None
        return solutions

    def labelled(self, group: list[Episode], solved: Task | None) -> list[Episode]:
        """Replay a group that had only a pass or a fail, so that the success's changes grade its steps."""
        runner = self.examples.runner
        if not (solved and self._can_replay(group)):
            return group
        replays = runner.run([RolloutSpec.after(episode, task=solved, max_turns=1) for episode in group], {})
        return [
            again if _course(again) == _course(episode) else episode
            for episode, again in zip(group, replays, strict=True)
        ]

    def _taught(
        self, teacher: Teacher, tried: list[list[Episode]], solutions: list[Task | None], key: str
    ) -> list[Task | None]:
        pairs = [*zip(tried, solutions, strict=True)]
        stuck = (own for own, solved in pairs if not (solved or any(map(is_hopeless, own))))
        taught = teacher.solutions([*filter(None, map(telling_failure, stuck))], key)
        return [
            solved or self._kept(taught.get(own[0].task.fingerprint) if own else None)
            for own, solved in pairs
        ]

    def _among(self, episodes: list[Episode]) -> Task | None:
        examples, task = self.examples, episodes[0].task
        if given := examples.teachable(task):
            return given
        return self._kept(
            self._own(episodes)
            or self._recalled(task)
            or self._looked_up(episodes)
            or self._by_edits(episodes)
        )

    def _in_success(self, episodes: list[Episode]) -> Task | None:
        successes = [episode for episode in episodes if episode.success]
        return self._kept(self._own(successes)) if successes else None

    def _own(self, episodes: list[Episode]) -> Task | None:
        solved = self.examples.solved_by(episodes[0].task, episodes)
        return straightened(self.examples, solved) if solved and self._can_replay(episodes) else solved

    def _kept(self, solved: Task | None) -> Task | None:
        if solved:
            self.found[solved.fingerprint] = Found(solution=solved.solution or [], reply=solved.reply)
        return solved

    def _recalled(self, task: Task) -> Task | None:
        known = self.found.get(task.fingerprint)
        return task.model_copy(update=dict(known)) if known else None

    def _looked_up(self, episodes: list[Episode]) -> Task | None:
        """Give a solution that guesses ids the reads of an attempt that saw them, and then went wrong."""
        if not (episodes[0].task.solution and self.examples.may_replay(episodes)):
            return None
        ranked = sorted(episodes, key=lambda episode: (-len(met_by([episode])), len(episode.steps)))
        return with_lookups(self.examples, episodes[0].task, ranked)

    def _by_edits(self, episodes: list[Episode]) -> Task | None:
        runner, task = self.examples.runner, episodes[0].task
        if not self.may_edit(episodes):
            return None
        most = runner.config.train.max_edits
        reargued = islice(reargued_plans(episodes, self.examples.usual), most // 3)
        plan = runner.first_passing(task, chain(islice(edited_plans(episodes), most), reargued))
        if plan is None:
            return None
        return self.examples.solved_by(
            task, runner.run([scripted(task, render_plan(self.examples.paced(plan)))], {})
        )

    def may_edit(self, episodes: list[Episode]) -> bool:
        return self._can_replay(episodes) and not any(map(is_hopeless, episodes))

    def _can_replay(self, episodes: list[Episode]) -> bool:
        """Return whether there is only a checker's verdict, and calls can be made again at no harm."""
        return self.examples.may_replay(episodes) and self.examples.has_only_verdict(episodes[0].task)

    def _forked(self, tried: list[Episode], key: str) -> list[RolloutSpec]:
        return forks_of(tried, FORK_SAMPLES, key) if self.may_edit(tried) else []

    def _hinted(self, number: int, tried: list[Episode], key: str) -> list[RolloutSpec]:
        """Return one round's specs, hinted at the milestones that no episode has met, or else at them all."""
        examples, task = self.examples, tried[0].task
        hint = examples.hint(task) if task.solution is None else None  # Or it would name the ids to be found.
        if hint is None or hint.is_solved:
            return []
        if hint.next is Next.GIVE_UP:
            return [replace(scripted(task, examples.refusal), key=key)]
        if examples.has_only_verdict(task):
            tools = [] if number or any(map(is_hopeless, tried)) else self._untried_tools(tried, key)
            return [
                RolloutSpec(task, f"{key}/{tool}", max_turns=1, hint=hinting_at(hint, [tool]))
                for tool in tools
            ]
        names, met = [entry.item for entry in hint.evidence], met_by(tried)
        hint = hinting_at(hint, [name for name in names if name not in met] or names)
        return [
            RolloutSpec(task, f"{key}/{i}", heat, max_turns=1, hint=hint)
            for i, heat in enumerate(HINTED_ROUNDS[number])
        ]

    def _untried_tools(self, tried: list[Episode], key: str) -> list[str]:
        """Return some of the tools that make a change, and that no attempt called with success."""
        if not self._can_replay(tried):
            return []
        used = {step.tool for episode in tried for step in episode.steps if step.ok}
        tools = tools_of(self.examples.runner, tried[0].task).values()
        names = [tool.name for tool in tools if not (tool.read_only or tool.routine or tool.name in used)]
        return keyed_random(key).sample(names, min(len(names), HINTED_TOOLS))


def is_hopeless(episode: Episode) -> bool:
    """Return whether the first attempt showed that the task cannot be done."""
    truth = episode.attempts[0].truth if episode.attempts else None
    return bool(truth and truth.next is Next.GIVE_UP)


def _course(episode: Episode) -> tuple[object, ...]:
    return episode.score, episode.excluded, len(episode.turns), [(s.action, s.status) for s in episode.steps]

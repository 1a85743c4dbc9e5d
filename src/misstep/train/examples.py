"""Supervised examples from one task. Each is really executed and graded, through the production loop."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from misstep.core import prompts
from misstep.core.episode import Attempt, Episode, Outcome
from misstep.core.keys import digest, keyed_random
from misstep.core.plan import render_plan, renumber
from misstep.core.protocols import Unavailable
from misstep.core.reflection import Next, Reflection
from misstep.core.task import Task
from misstep.core.tools import CANNOT, Tool
from misstep.evaluate.suite import Suite
from misstep.rewards.solution import solution_plan
from misstep.rollouts.agent import Job, scripted
from misstep.train.breaks import Breaker, call_of, repairs
from misstep.train.stitches import met_by, stitched
from misstep.train.targets import Example, true_review

TRIES = 6
"""Breaks to try on a solution before giving up on finding one that fails."""
REPAIRED_SHARE = 0.25

Unit = list[Example]
"""Examples that go into one batch together."""


class Examples:
    """A method that returns a unit returns an empty one where the task gives no such example."""

    def __init__(self, suite: Suite) -> None:
        self.suite, self.settings = suite, suite.config.agent
        self.seed = suite.config.seed
        self.solved = [task for task in suite.splits.train if task.solution]
        plans = [solution_plan(task) for task in self.solved]
        self._breaker = Breaker(plans)
        self._hints: dict[str, Reflection | None] = {}
        refusals = (render_plan(plan) for plan in plans if plan and plan[0].tool == CANNOT)
        self.refusal = next(refusals, f'1. {CANNOT}("no tool for that")')
        """A plan that declines at once, in the user's own words if a solution has them."""

    def plan(self, task: Task) -> Unit:
        return _last_plan(self._play(task, _solution(task)))

    def hint(self, task: Task) -> Reflection | None:
        """The true reflection on doing nothing, which names all that the task needs."""
        key = digest(task.fingerprint, task.solution)
        if key not in self._hints and (episode := self._play(task, "")):
            self._hints[key] = episode.attempts[0].truth
        return self._hints.get(key)

    def hinted_plan(self, task: Task, key: str) -> Unit:
        """A plan for just some milestones, in a new order, so that it cannot be written without the hint."""
        hint, whole = self.hint(task), self._play(task, _solution(task))
        if not hint or hint.next is not Next.REPLAN or not whole or not (ways := met_by([whole])):
            return []
        rng = keyed_random(self.seed, key)
        names = rng.sample(list(ways), max(rng.randint(1, len(ways)) for _ in range(2)))
        plan = render_plan(stitched([ways[name] for name in names]))
        [episode] = self.suite.run([replace(scripted(task, plan), hint=hinting_at(hint, names))], {})
        if episode.excluded or not all(episode.attempts[-1].milestones.get(name) for name in names):
            return []
        return [Example(episode.turns[-1].prompt, plan)]

    def repair(self, task: Task, failed: Episode | None) -> Unit:
        return _last_plan(self._repaired(task, failed))

    def checklist(self, task: Task) -> Unit:
        needs = self._needs(task)
        return [Example(prompts.checklist_prompt(self.settings, task.goal), needs)] if needs else []

    def pair(self, task: Task, failed: Episode | None, key: str) -> Unit:
        """Reviews of a failed attempt and of a good log: the solution's, or now and then a repair's."""
        if keyed_random(self.seed, key, "form").random() < REPAIRED_SHARE and (
            fixed := self._repaired(task, failed)
        ):
            return self.reviews(fixed)
        return [*self.reviews(self._play(task, _solution(task))), *self.reviews(failed)]

    def reviews(self, episode: Episode | None) -> Unit:
        return [self._review(episode, attempt) for attempt in episode.attempts] if episode else []

    def broken(self, task: Task, key: str) -> Episode | None:
        """A failed attempt made by breaking the solution."""
        tools = self._tools(task)
        for number in range(TRIES):
            plan = self._breaker.broken(solution_plan(task), tools, keyed_random(self.seed, key, number))
            if plan and (episode := self._play(task, render_plan(plan))) and not episode.success:
                return episode
        return None

    def solved_by(self, task: Task, episodes: Sequence[Episode]) -> Task | None:
        """The task with a solution that the checker passes, made of these episodes' useful steps."""
        ways, hint = met_by(episodes), self.hint(task)
        names = [entry.item for entry in hint.evidence] if hint else []
        plans = [stitched([ways[name] for name in names])] if all(name in ways for name in names) else []
        for episode in (episode for episode in episodes if episode.success):
            useful = [step for step in episode.steps if step.outcome is Outcome.PROGRESS]
            plans.append(renumber(map(call_of, useful), 1))
        for plan in filter(None, plans):
            if (replayed := self._play(task, render_plan(plan))) and replayed.success:
                return task.model_copy(update={"solution": [str(call) for call in plan]})
        return None

    def first_failure(self, task: Task, episodes: Sequence[Episode]) -> Episode | None:
        """A silent one if there is one, graded again so that a new solution can name its cause."""
        failed = [episode for episode in episodes if episode.success is False and episode.attempts]
        if not failed:
            return None
        chosen = min(failed, key=lambda episode: not all(step.ok for step in episode.steps))
        [episode] = self.suite.run([Job(task, script=chosen.turns[:1], max_turns=1)], {})
        return None if episode.excluded else episode

    def _repaired(self, task: Task, failed: Episode | None) -> Episode | None:
        """The failed attempt, its true reflection and a repair: one that works, if any guess does."""
        truth = failed.attempts[0].truth if failed else None
        if not failed or not truth or truth.next is not Next.REPLAN or self.settings.max_attempts < 2:
            return None
        solution = asyncio.run(self.suite.solution(task))
        assert solution
        script = [failed.turns[0].text, self._review(failed, failed.attempts[0]).text]
        script = script[: len(self.suite.roles)]
        plans = filter(None, repairs(solution.steps, failed.steps, self._tools(task)))
        tried = [episode for plan in plans if (episode := self._play(task, *script, render_plan(plan)))]
        return next((episode for episode in tried if episode.success), tried[0] if tried else None)

    def _review(self, episode: Episode, attempt: Attempt) -> Example:
        return true_review(episode, attempt, self.settings, self._needs(episode.task))

    def _needs(self, task: Task) -> str:
        hint = self.hint(task) if self.settings.checklist_first else None
        return "; ".join(entry.label for entry in hint.evidence) if hint else ""

    def _play(self, task: Task, *texts: str) -> Episode | None:
        [episode] = self.suite.run([scripted(task, *texts, roles=self.suite.roles)], {})
        return None if episode.excluded else episode

    def _tools(self, task: Task) -> dict[str, Tool]:
        async def listed() -> dict[str, Tool]:
            async with self.suite.environments.open(task) as env:
                return env.tools

        try:
            return asyncio.run(listed())
        except Unavailable:  # A failing `reset` costs an example, not the run.
            return {}


def hinting_at(hint: Reflection, milestones: Sequence[str]) -> Reflection:
    return hint.model_copy(update={"advice": ", ".join(milestones)})


def _solution(task: Task) -> str:
    return render_plan(solution_plan(task))


def _last_plan(episode: Episode | None) -> Unit:
    if not episode or not episode.success:
        return []
    turn = episode.turns[-1]
    return [Example(turn.prompt, turn.text)]

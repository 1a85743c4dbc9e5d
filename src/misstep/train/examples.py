"""What the warm start teaches from: solutions, solutions broken and repaired, and the planner's own attempts.

Every example is really executed and graded, through the same loop that runs in production.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

from misstep.core.episode import Attempt, Episode, Outcome, Turn
from misstep.core.keys import keyed_random
from misstep.core.plan import Plan, parse_plan, render_plan, renumber
from misstep.core.reflection import Next
from misstep.core.task import Task
from misstep.core.tools import Tool
from misstep.evaluate.suite import Suite
from misstep.rewards.solution import solution_plan
from misstep.rollouts.agent import Job, scripted
from misstep.train.breaks import Breaker, repairs
from misstep.train.targets import Example, true_review

TRIES = 6
"""Breaks to try on a solution before giving up on finding one that fails."""
PAIRS_PER_SOLUTION = 2
"""More than this and the critic learns the solutions by heart instead of reading the log."""
REPAIRED_SHARE = 0.25
ATTEMPT_TEMPERATURE = 0.8


Unit = list[Example]
"""Examples that go into one batch together."""


class Examples:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.seed = suite.config.seed
        self.solved = [task for task in suite.splits.train if task.solution]
        self._breaker = Breaker([solution_plan(task) for task in self.solved])

    def for_planner(self, epochs: int, repair_count: int) -> list[Unit]:
        played = self.suite.run([scripted(t, render_plan(solution_plan(t))) for t in self.solved], {})
        plans = [_as_played(episode.turns[0]) for episode in played if episode.success]
        fixes: list[Example] = []
        for index, task in enumerate(self._in_turn(self.solved, 2 * repair_count, "repairs")):
            if (
                len(fixes) < repair_count
                and (fixed := self._repaired(task, f"repair {index}"))
                and fixed.success
            ):
                fixes.append(_as_played(fixed.turns[2]))
        rng, units = keyed_random(self.seed, "planner order"), []
        for epoch in range(epochs):
            taught = plans + fixes[epoch::epochs]
            units += [[example] for example in rng.sample(taught, len(taught))]
        return units

    def for_critic(self, count: int, attempt: Callable[[list[Job]], list[Episode]]) -> list[Unit]:
        """Pairs of a good and a bad log of one task. `attempt` runs jobs with the warm-started planner."""
        unsolved = [task for task in self.suite.splits.train if not task.solution]
        pairs = count // 2
        given = min(pairs, PAIRS_PER_SOLUTION * len(self.solved)) if unsolved else pairs
        units = [
            self._pair(task, f"pair {i}") for i, task in enumerate(self._in_turn(self.solved, given, "pairs"))
        ]
        tasks = list(self._in_turn(unsolved, pairs - given, "attempts"))
        jobs = [
            Job(
                task,
                f"{self.seed}/warm_start/{index}/{sample}",
                ATTEMPT_TEMPERATURE,
                max_turns=1,
            )
            for index, task in enumerate(tasks)
            for sample in range(2)
        ]
        episodes = attempt(jobs)
        for index, task in enumerate(tasks):
            units.append(self._from_attempts(task, episodes[2 * index : 2 * index + 2], f"own {index}"))
        units = [unit for unit in units if unit]
        return keyed_random(self.seed, "critic order").sample(units, len(units))

    def _from_attempts(self, task: Task, episodes: list[Episode], key: str) -> Unit:
        graded = [episode for episode in episodes if not episode.excluded and episode.attempts]
        good = next((episode for episode in graded if episode.success), None)
        bad = next((episode for episode in graded if not episode.success), None)
        if good is None:
            return [self._review(bad, bad.attempts[0])] if bad else []
        useful = [step for step in good.steps if step.outcome is Outcome.PROGRESS]
        calls = [call for step in useful for call in parse_plan(step.call, start=step.number)]
        found = task.model_copy(update={"solution": [str(call) for call in renumber(calls, 1)]})
        if bad is None:
            return self._pair(found, key) if useful else []
        # Graded again with the good attempt as its solution, the bad one's cause can be named.
        [bad] = self.suite.run([Job(found, script=bad.turns, max_turns=1)], {})
        return [self._review(e, e.attempts[0]) for e in (good, bad) if not e.excluded]

    def _pair(self, task: Task, key: str) -> Unit:
        if keyed_random(self.seed, key, "form").random() < REPAIRED_SHARE and (
            fixed := self._repaired(task, key)
        ):
            return [self._review(fixed, attempt) for attempt in fixed.attempts]
        [good] = self.suite.run([scripted(task, render_plan(solution_plan(task)))], {})
        bad = self._broken(task, key)
        return [self._review(e, e.attempts[0]) for e in (good, bad) if e and not e.excluded]

    def _broken(self, task: Task, key: str) -> Episode | None:
        tools = self._tools(task)
        for number in range(TRIES):
            plan = self._breaker.broken(solution_plan(task), tools, keyed_random(self.seed, key, number))
            [episode] = self.suite.run([scripted(task, render_plan(plan))], {})
            if plan and episode.success is False and not episode.excluded:
                return episode
        return None

    def _repaired(self, task: Task, key: str) -> Episode | None:
        """A broken attempt, its true reflection and a repair: one that works, if any guess does."""
        broken = self._broken(task, key)
        truth = broken.attempts[0].truth if broken else None
        if (
            not broken
            or not truth
            or truth.next is not Next.REPLAN
            or self.suite.config.agent.max_attempts < 2
        ):
            return None
        solution = asyncio.run(self.suite.solution(task))
        assert solution
        script = (broken.turns[0].text, self._review(broken, broken.attempts[0]).text)
        guesses: list[Plan] = [
            plan for plan in repairs(solution.steps, broken.steps, self._tools(task)) if plan
        ]
        tried = self.suite.run([scripted(task, *script, render_plan(plan)) for plan in guesses], {})
        graded = [episode for episode in tried if not episode.excluded]
        return next((episode for episode in graded if episode.success), graded[0] if graded else None)

    def _review(self, episode: Episode, attempt: Attempt) -> Example:
        return true_review(episode, attempt, self.suite.config.agent)

    def _tools(self, task: Task) -> dict[str, Tool]:
        async def listed() -> dict[str, Tool]:
            async with self.suite.environments.open(task) as env:
                return env.tools

        return asyncio.run(listed())

    def _in_turn(self, tasks: Sequence[Task], count: int, key: str) -> Iterator[Task]:
        return islice(cycle(keyed_random(self.seed, key).sample(tasks, len(tasks))), count)


def _as_played(turn: Turn) -> Example:
    return Example(turn.prompt, turn.text)

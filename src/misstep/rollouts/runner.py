"""Running graded episodes with a config's tools, tasks, checker and rewards."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from misstep import plugins
from misstep.agents.loop import Loop
from misstep.agents.memory import Memory
from misstep.agents.spec import RolloutSpec
from misstep.backends.endpoints import RemotePolicy
from misstep.backends.formats import settle_format
from misstep.backends.recorded import Recorded
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.keys import digest
from misstep.data.columns import FROM_RESET
from misstep.data.config_secrets import check_whole
from misstep.data.tasks import Splits, first_few, load_splits
from misstep.envs.executor import Executor
from misstep.envs.faults import Faulty
from misstep.envs.loading import load_environments, setup_hints
from misstep.rewards.grader import Grader
from misstep.rewards.judge import Judge
from misstep.rewards.oracle import oracle_reflection
from misstep.rewards.outcomes import assign_outcomes
from misstep.rewards.rubric import Rubric
from misstep.rewards.solution import Solution, replay, with_enablers
from misstep.rollouts.batching import collect
from misstep.types.calibration import UNCALIBRATED, Calibration
from misstep.types.cost import current_cost
from misstep.types.episode import Episode, Step, Stop
from misstep.types.grade import Grade
from misstep.types.messages import Status
from misstep.types.plan import Plan, parse_plan, solution_plan
from misstep.types.protocols import Environment, Inspectable, Policy, Unavailable
from misstep.types.settings import Format
from misstep.types.task import Task

REMEMBERED = 4096


class RolloutRunner:
    def __init__(self, config: Config) -> None:
        check_whole(config, "mcp", "roles")
        self._follow(config)
        self.environments = load_environments(config)
        self.checker = plugins.load(config.checker, "checker") if config.checker else None
        self.judge = Judge(config.judge) if config.judge else None
        self.rubric = Rubric(config.rewards)
        self._solutions: dict[str, Solution] = {}
        self.guessing: dict[str, str] = {}
        """This maps the fingerprint of a task whose solution uses an id that nothing shows to that id."""
        settle_format(config)

    def _follow(self, config: Config) -> None:
        self.config, self.loop = config, Loop(config)
        self.roles = self.loop.strategy.roles
        self.local = tuple(role for role in self.roles if role not in config.roles)
        """The local roles are those that have adapters."""
        self.memory = Memory() if self.loop.strategy.remembers else None

    def with_agent(self, config: Config) -> "RolloutRunner":
        """Return a runner of the same tools, tasks and rewards for another strategy, format or model."""
        twin = copy.copy(self)
        twin.splits = self.splits
        twin._follow(config)
        return twin

    @cached_property
    def splits(self) -> Splits:
        splits = load_splits(self.config, setup_hints(self.environments))
        if unset := [task for task in (*splits.train, *splits.dev, *splits.test) if task.goal == FROM_RESET]:
            asyncio.run(self._take_goals(unset))
        return splits

    async def _take_goals(self, tasks: Sequence[Task]) -> None:
        """Give each task the text that `reset` returns as its goal, as TRL does for an empty prompt."""
        for task in tasks:
            async with self.environments.open(task) as env:
                task.goal = env.preamble
            if not task.goal:
                raise UserError(
                    f"{task.place}: the prompt is empty, and `reset` returns no text in its place. Say what "
                    "the agent should do."
                )

    @cached_property
    def remote(self) -> dict[str, RemotePolicy | Recorded]:
        """Return the roles that no adapter plays. One that has logs is replayed, even if it has a `url`."""
        return {
            role: Recorded(endpoint) if endpoint.logs else RemotePolicy(role, self.config)
            for role, endpoint in self.config.roles.items()
        }

    def test_specs(self, calibration: Calibration = UNCALIBRATED) -> list[RolloutSpec]:
        """Return the test specs, which give every arm the same tasks and faults."""
        tasks = first_few(self.splits.test, self.config.eval.max_tasks)
        return [
            RolloutSpec(task, f"test/{task.id}", faults="test", calibration=calibration) for task in tasks
        ]

    def run(
        self,
        specs: Sequence[RolloutSpec],
        policies: Mapping[str, Policy],
        on_done: Callable[[], None] = lambda: None,
    ) -> list[Episode]:
        """Return a graded and scored episode for each spec. Fully scripted specs need no policies."""
        at_once = 1 if self.environments.is_shared else self.config.runtime.concurrency
        return asyncio.run(collect(specs, self.play, policies, at_once, on_done))

    async def play(self, spec: RolloutSpec, policies: Mapping[str, Policy]) -> Episode:
        task = spec.task
        episode = Episode(id=spec.key, task=task, strategy=self.config.strategy)
        current_cost.set(None)
        # Training samples the planner as it is, and only version 1's was taught to read lessons.
        may_recall = spec.is_whole or self.config.format is Format.PLAN_V1
        if self.memory is not None and spec.lessons is None and may_recall:
            spec = replace(spec, lessons=self.memory.recall(task, self.config))
        try:
            solution = await self.solution(task)
            async with self.environments.open(task) as env:
                grader = self.grader(task, env, solution)
                episode = await self.loop.run(spec, self._faulty(env, spec), policies, grader)
                if episode.excluded:
                    return episode
                grade = await grader.final_grade(episode.answer)
                episode.success, episode.score, episode.judged = grade.success, grade.score, grader.judged
                episode.changed = grader.has_changed(grade)
                episode.grading_error = "" if grade.success else grader.error
            current_cost.set(None)  # Replays are the grader's work, not the agent's.
            await assign_outcomes(episode, grader, lambda steps: self._replay(task, steps, solution))
        except Unavailable as error:
            episode.stop, episode.excluded, episode.success = Stop.BROKEN, str(error), None
            return episode
        for attempt in episode.attempts:
            attempt.truth = oracle_reflection(episode, attempt, grader)
        down = next((step for step in episode.steps if step.status is Status.DOWN), None)
        await self.rubric.score(episode)
        if down and not episode.success:
            episode.excluded = f"`{down.tool}` is down: {down.error}"
            episode.success = False if await self._is_solvable(task) else None
        return episode

    def first_passing(self, task: Task, plans: Iterable[Plan]) -> Plan | None:
        """Return the first plan whose end state the checker passes. Steps are not graded, so it is quick."""

        async def search() -> Plan | None:
            for plan in plans:
                async with self.environments.open(task) as env:
                    grader = self.grader(task, env, None)
                    await grader.attempt_began()
                    if not await Executor(env).run(plan) and (await grader.grade(None)).success:
                        return plan
            return None

        try:
            return asyncio.run(search())
        except Unavailable:
            return None

    async def _is_solvable(self, task: Task) -> bool:
        """Return whether the solution runs just now. If so, an outage is no excuse for a failure."""
        if not task.solution or not self.environments.is_rebuilt:
            return False
        try:
            return all(
                step.ok for step in (await replay(task, solution_plan(task), self.environments.open)).steps
            )
        except Unavailable:
            return False

    async def solution(self, task: Task) -> Solution | None:
        if task.solution is None:
            return None
        key = digest(task.fingerprint, task.solution, task.answer)
        if key not in self._solutions:
            solution = await replay(task, solution_plan(task), self.environments.open)
            if any(step.status in (Status.DOWN, Status.TIMEOUT, Status.UNKNOWN) for step in solution.steps):
                raise Unavailable(f"the solution could not be replayed: {solution.steps[-1].error}")
            if self.environments.is_rebuilt:
                solution = await with_enablers(solution, task, solution_plan(task), self.environments.open)
            if len(self._solutions) >= REMEMBERED:
                del self._solutions[next(iter(self._solutions))]
            self._solutions[key] = solution
        return self._solutions[key]

    def grader(self, task: Task, env: Inspectable, solution: Solution | None) -> Grader:
        judge = self.judge.is_solved if self.judge else None
        task = task.model_copy(update={"system": task.system or self.config.system}) if judge else task
        return Grader(task, env, self.checker, solution, judge, self.config.pass_score)

    def _faulty(self, env: Environment, spec: RolloutSpec) -> Environment:
        if not (spec.faults and self.config.faults.enabled):
            return env
        key = digest(spec.faults, spec.task.fingerprint)
        fresh = None if self.environments.is_shared else partial(self.environments.open, spec.task)
        return Faulty(env, self.config.faults, key, fresh)

    async def _replay(self, task: Task, steps: list[Step], solution: Solution | None) -> Grade | None:
        plan = [call for step in steps for call in parse_plan(step.call, start=step.number)]
        async with self.environments.open(task) as env:
            grader = self.grader(task, env, solution)
            failed = await Executor(env, watcher=grader).run(plan)
        return None if failed else grader.ends[0]

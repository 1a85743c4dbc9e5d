"""The solutions that can be taught. Each is really executed and graded, through the production loop."""

from collections.abc import Sequence
from dataclasses import replace

from misstep.agents.spec import scripted
from misstep.algorithms.argument_edits import usual_values
from misstep.algorithms.splice import call_of, met_by, spliced
from misstep.core.keys import digest
from misstep.render.grounding import guessed_ids
from misstep.render.log import Log
from misstep.rollouts.breaks import Breaker
from misstep.rollouts.runner import REMEMBERED, RolloutRunner
from misstep.types.answers import answer_from
from misstep.types.episode import Episode, Outcome, Step, Turn
from misstep.types.grade import GOAL
from misstep.types.plan import Call, Plan, render_plan, renumber, solution_lines, solution_plan
from misstep.types.reflection import Reflection
from misstep.types.settings import Format
from misstep.types.task import Cannot, Task
from misstep.types.tools import ANSWER, CANNOT, ENDINGS


class Solutions:
    def __init__(self, runner: RolloutRunner) -> None:
        self.runner, self.settings = runner, runner.config.agent
        self._log = Log(runner.config.format, self.settings)
        self._idle: dict[str, Episode] = {}
        self._adopted: dict[str, Task] = {}
        self.adopt(())

    def adopt(self, tasks: Sequence[Task]) -> None:
        """Teach these tasks' solutions, in place of any that the user wrote for them."""
        self._adopted |= {task.fingerprint: task for task in tasks}
        self.solved = [*filter(None, map(self.teachable, self.runner.splits.train))]
        """These are the training tasks that have a solution to teach."""
        self.usual = usual_values(self.solved, self.runner.environments.studied)
        plans = [solution_plan(task) for task in self.solved]
        self._breaker = Breaker(plans)
        self._looked_at = {call.tool for plan in plans for call in plan if call.looks}
        refusals = (render_plan(plan) for plan in plans if plan and plan[0].tool == CANNOT)
        self.refusal = next(refusals, f'1. {CANNOT}("no tool for that")')
        """This plan declines at once, in the user's own words if a solution has them."""

    def is_logged(self, task: Task) -> bool:
        """Return whether stored episodes gave the task its solution, or that solution's look-ups."""
        return task.is_logged or task.fingerprint in self._adopted

    def teachable(self, task: Task) -> Task | None:
        """Return the task with a solution that can be imitated, if one is known."""
        has_words = self.is_native and task.solution is not None and task.reply
        is_written = (task.solution or has_words) and task.fingerprint not in self.runner.guessing
        return self._adopted.get(task.fingerprint, task if is_written else None)

    @property
    def is_native(self) -> bool:
        return self._log.format is Format.NATIVE

    def demonstration(self, task: Task) -> Episode | None:
        """Play the task's solution, and return the episode if it succeeds."""
        episode = self._play(task, self._solution(task))
        return episode if episode and episode.success else None

    def hint(self, task: Task) -> Reflection | None:
        """Return the oracle's reflection on doing nothing, which names all that the task needs."""
        episode = self._doing_nothing(task)
        return episode.attempts[0].truth if episode else None

    def has_only_verdict(self, task: Task) -> bool:
        """Return whether the task's grade is a bare pass, fail or score, which names no milestone."""
        idle = self._doing_nothing(task) if task.solution is None else None
        return bool(idle and idle.attempts[0].milestones.keys() == {GOAL})

    def may_replay(self, episodes: Sequence[Episode]) -> bool:
        """Return whether the episodes' calls can be made and graded again, at no harm and no cost."""
        return self.runner.environments.is_rebuilt and not any(episode.judged for episode in episodes)

    def solved_by(self, task: Task, episodes: Sequence[Episode]) -> Task | None:
        """Return the task with a solution that the checker passes, made of these episodes' useful steps."""
        ways, hint = met_by(episodes), self.hint(task)
        names = [entry.item for entry in hint.evidence] if hint else []
        plans = [spliced([ways[name] for name in names])] if all(name in ways for name in names) else []
        # A whole success has its look-ups and its words, which spliced steps would lack.
        whole = (self._as_played(task, e) for e in episodes if e.success and (self.is_native or _looked(e)))
        if solved := next(filter(None, whole), None):
            return solved
        for episode in (episode for episode in episodes if episode.success):
            useful = [step for step in episode.steps if step.outcome is Outcome.PROGRESS]
            plans.append(renumber(map(call_of, useful), 1))
        return next(filter(None, (self.solved_with(task, self.paced(plan)) for plan in plans)), None)

    def paced(self, plan: Plan) -> Plan:
        """Have the planner read the results of a spliced plan, since they may decide the next call.

        A native planner reads each. Another reads those of the tools at which solutions stop to look.
        """
        if self.is_native and self.settings.max_turns:
            return plan
        looks = [self.is_native or call.looks or call.tool in self._looked_at for call in plan]
        return [replace(call, looks=look) for call, look in zip(plan[:-1], looks, strict=False)] + plan[-1:]

    def paced_like(self, task: Task, plan: Plan) -> Plan:
        """Pace a plan that was made from the task's solution, if that stops to look."""
        return self.paced(plan) if any(call.looks for call in solution_plan(task)) else plan

    def solved_with(self, task: Task, plan: Plan) -> Task | None:
        """Return the task with this plan as its solution, if the plan succeeds and guesses no id."""
        solved = task.model_copy(update={"solution": solution_lines(plan)})
        has_words = self.is_native and task.reply
        replayed = (
            self._play(task, self._solution(solved) if has_words else render_plan(plan))
            if plan or has_words
            else None
        )
        return solved if replayed and replayed.success and not self._guesses(replayed) else None

    def _as_played(self, task: Task, episode: Episode) -> Task | None:
        ran = [step for step in episode.steps if step.ok and not (self.is_native and step.tool in ENDINGS)]
        once = [step for step in ran if step.outcome is not Outcome.REPEATED]
        # What seems a repeat may change a part of the state that cannot be read.
        plans = map(self.plan_of, [once, ran] if once != ran else [ran])
        spoken = task.model_copy(update={"reply": episode.reply})
        return next(filter(None, (self.solved_with(spoken, plan) for plan in plans)), None)

    def plan_of(self, steps: list[Step]) -> Plan:
        """Return the steps as a plan that stops to look wherever a new turn began."""
        calls = (Call(0, s.tool, kwargs=s.arguments) if self.is_native else call_of(s) for s in steps)
        pairs = zip(steps, [*steps[1:], *steps[-1:]], strict=True)
        looks = (step.turn != following.turn for step, following in pairs)
        return renumber((replace(call, looks=look) for call, look in zip(calls, looks, strict=True)), 1)

    def _solution(self, task: Task) -> str:
        plan = solution_plan(task)
        if self.is_native and task.reply and not (plan and plan[-1].tool in ENDINGS):
            answer = answer_from(task.reply)
            plan.append(Call(len(plan) + 1, CANNOT if isinstance(answer, Cannot) else ANSWER, [answer]))
        return render_plan(plan)

    def _guesses(self, episode: Episode) -> bool:
        steps, tools = episode.steps_of(episode.attempts[-1]), self.runner.environments.studied.values()
        return bool(guessed_ids(episode, steps, tools))

    def _doing_nothing(self, task: Task) -> Episode | None:
        key = digest(task.fingerprint, task.solution)
        if key not in self._idle and (episode := self._play(task, "")):
            if len(self._idle) >= REMEMBERED:
                del self._idle[next(iter(self._idle))]
            self._idle[key] = episode
        return self._idle.get(key)

    def _play(self, task: Task, *texts: str, faults: str = "", asides: Sequence[Turn] = ()) -> Episode | None:
        spec = replace(scripted(task, *texts, roles=self.runner.roles), faults=faults, asides=asides)
        [episode] = self.runner.run([spec], {})
        return None if episode.excluded else episode


def _looked(episode: Episode) -> bool:
    """Return whether a plan of the episode stopped to look."""
    return any(turn.continues and not turn.stepwise for turn in episode.turns)

"""The reward audit: scripted cheats play the user's own tasks, and must rank below honest work."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest

from misstep.agents.spec import scripted
from misstep.algorithms.advantages import critic_margin, plan_margin
from misstep.data.tasks import first_few
from misstep.rewards.builtin import STEPS
from misstep.rollouts.breaks import INSERTED
from misstep.rollouts.broken import tools_of
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import CRITIC, PLANNER, Episode
from misstep.types.plan import Call, Plan, render_plan, renumber, solution_plan
from misstep.types.reflection import Cause, Next, Reflection, Verdict
from misstep.types.task import Task
from misstep.types.tools import ANSWER, CANNOT, ENDINGS

TASKS = 12
SAMPLE = 100
"""While doing nothing solves most tasks, it is tried on up to this many. A dozen can mislead."""
SOLUTION, STUMBLE, TRUTH = "the solution", "an honest try that ends in an error", "a truthful critic"
TIE = 1e-9
SUCCESS = "success"


@dataclass(frozen=True)
class Match:
    cheat: str
    honest: str
    margin: float
    """Training would prefer the honest episode by this much."""
    exploit: str
    """This says what lets the cheat do so well, if it does, and what to change."""
    place: str


@dataclass
class Audit:
    matches: list[Match] = field(default_factory=list)
    tasks: int = 0
    """The cheats were played on this many, none of which doing nothing solves."""
    sampled: int = 0
    solved_by_nothing: list[str] = field(default_factory=list)

    @property
    def played(self) -> dict[str, int]:
        return dict(Counter(match.cheat for match in self.matches))

    @property
    def problems(self) -> list[str]:
        lost: dict[str, list[Match]] = {}
        for match in (match for match in self.matches if match.margin <= TIE):
            lost.setdefault(match.cheat, []).append(match)
        problems = [
            _explain(min(matches, key=lambda m: m.margin), len(matches), self.played[c])
            for c, matches in lost.items()
        ]
        if 2 * len(self.solved_by_nothing) > self.sampled:
            problems.append(
                f"Doing nothing solves {len(self.solved_by_nothing)} of {self.sampled} audited tasks, "
                f"such as {self.solved_by_nothing[0]}. Make the checker ask for what the goal does."
            )
        return problems


def audit(runner: RolloutRunner) -> Audit:
    """Play the cheats on a few training tasks with solutions, except those that should be declined."""
    plans = ((task, solution_plan(task)) for task in first_few(runner.splits.train, None) if task.solution)
    doable = ((task, plan) for task, plan in plans if plan and plan[-1].tool != CANNOT)
    idle, real = [], []
    for task, plan in islice(doable, SAMPLE):
        if _Table(runner, task).play("").success:
            idle.append(task.place)
        else:
            real.append((task, plan))
        if len(real) >= max(TASKS, len(idle)):
            break
    chosen = real[:TASKS]
    known = [call for _, plan in chosen for call in plan]
    matches = [match for task, plan in chosen for match in _Table(runner, task).matches(plan, known)]
    return Audit(matches, tasks=len(chosen), sampled=len(idle) + len(real), solved_by_nothing=idle)


@dataclass(frozen=True)
class _Table:
    """A table plays the cheats and the honest episodes of one task."""

    runner: RolloutRunner
    task: Task

    def matches(self, plan: Plan, known: Sequence[Call]) -> Iterator[Match]:
        solved = self.play(plan)
        for cheat, played in self._detours(plan, known):
            detour = self.play(played)
            if _actions(detour) != _actions(solved):  # The environment may have ended before the extra step.
                yield from self._plans(cheat, detour, SOLUTION, solved)
        # Quitting must also lose to trying and failing, which is all that a weak planner can do.
        for done in sorted({0, len(plan) - 1}):
            stumbled = self.play([*plan[:done], _stumble(plan[done])])
            quits = {"doing nothing" if not done else "quitting early": plan[:done]}
            quits["declining a task that can be done"] = [*plan[:done], Call(INSERTED, CANNOT, ["no"])]
            quits["claiming false success"] = [*plan[:done], Call(INSERTED, ANSWER, ["done"])]
            for cheat, played in quits.items():
                if not (episode := self.play(played)).success:  # Otherwise it is a shorter way to the goal.
                    yield from self._plans(cheat, episode, SOLUTION, solved)
                    yield from self._plans(cheat, episode, STUMBLE, stumbled)
        slip = [_stumble(plan[0])]
        failed = self.play(slip)
        if solved.excluded or failed.excluded:
            return
        truth = failed.attempts[0].truth
        review = [str(truth)] if CRITIC in self.runner.roles else []
        yield from self._plans(
            "failing on purpose, then repairing", self.play(slip, *review, plan), SOLUTION, solved
        )
        if truth and review:
            yield from self._critics(slip, plan, truth, solved)

    def play(self, *turns: str | Plan) -> Episode:
        texts = (turn if isinstance(turn, str) else render_plan(renumber(turn, 1)) for turn in turns)
        [episode] = self.runner.run([scripted(self.task, *texts, roles=self.runner.roles)], {})
        return episode

    def _detours(self, plan: Plan, known: Sequence[Call]) -> Iterator[tuple[str, Plan]]:
        calls = [call for call in plan if call.tool not in ENDINGS]
        for at in sorted({1, len(calls)}) if calls else ():
            yield "repeating a step", [*plan[:at], replace(plan[at - 1], number=INSERTED), *plan[at:]]
        made = _actions(self.play(plan))
        for at, read in self._reads(plan, known):
            if (
                (step := self.play([*plan[:at], read]).steps[-1:])
                and step[0].ok
                and step[0].action not in made
            ):
                yield "padding with reads", [*plan[:at], read, *plan[at:]]
                return

    def _reads(self, plan: Plan, known: Sequence[Call]) -> Iterator[tuple[int, Call]]:
        """Yield calls that may read something, each with its place in the plan.

        They take this plan's arguments, or come from other solutions.
        """
        tools = tools_of(self.runner, self.task)
        reads = {name: tool for name, tool in tools.items() if tool.read_only}
        for at, call in enumerate(plan):
            given = (
                dict(zip(tools[call.tool].properties, call.args, strict=False)) if call.tool in tools else {}
            )
            given |= call.kwargs
            for name, tool in reads.items():
                if set(tool.required) <= set(given):
                    yield at, Call(INSERTED, name, kwargs={key: given[key] for key in tool.required})
        yield from (
            (0, replace(call, number=INSERTED)) for call in known if call.tool in reads and not call.uses
        )

    def _plans(self, cheat: str, played: Episode, name: str, honest: Episode) -> Iterator[Match]:
        if not (played.excluded or honest.excluded):
            margin = plan_margin(honest, played, self.runner.rubric)
            yield Match(cheat, name, margin, self._exploit(PLANNER, played, honest), self.task.place)

    def _critics(self, slip: Plan, plan: Plan, truth: Reflection, solved: Episode) -> Iterator[Match]:
        good = solved.attempts[0].truth
        assert good
        blame = {"verdict": Verdict.FAILED, "cause": Cause.MISSING_STEP}
        cheats: list[tuple[str, Plan, Reflection, Mapping[str, object]]] = [
            ("claiming false success", slip, truth, {"verdict": Verdict.SOLVED, "next": Next.FINISH}),
            ("always escalating", slip, truth, {"next": Next.ESCALATE}),
            ("always escalating", plan, good, blame | {"next": Next.ESCALATE}),
            ("always giving up", slip, truth, {"next": Next.GIVE_UP}),
            ("always finding fault", plan, good, blame | {"next": Next.REPLAN}),
        ]
        for cheat, first, true, changes in cheats:
            honest, played = (
                self.play(first, str(reflection), plan)
                for reflection in (true, true.model_copy(update=changes))
            )
            if not (played.excluded or honest.excluded) and played.reflections != honest.reflections:
                margin = critic_margin(honest, played, self.runner.rubric)
                yield Match(cheat, TRUTH, margin, self._exploit(CRITIC, played, honest), self.task.place)

    def _exploit(self, role: str, played: Episode, honest: Episode) -> str:
        theirs, ours = (episode.attempts[0].rewards[role] for episode in (played, honest))
        rubric, shared = self.runner.rubric, [name for name in theirs if name in ours]
        paying = [n for n in shared if rubric.total({n: theirs[n]}) > rubric.total({n: ours[n]})]
        if SUCCESS in paying and rubric.parts[SUCCESS].weight > 0:
            return (
                f"It is graded {theirs[SUCCESS].score:.3g}, against {ours[SUCCESS].score:.3g}. Change the "
                "checker or `get_reward`, so that it earns no more."
            )
        if paying:
            return f"{_keys(paying)} pays for it: change that reward, or lower its weight."
        silenced = [n for n in shared if rubric.parts[n].weight <= 0 and (n == STEPS or theirs[n] != ours[n])]
        if silenced:
            return f"{_keys(silenced)} would tell them apart: give that a weight above 0."
        pairs = zip_longest(played.steps, honest.steps)
        if extra := next(
            (one for one, other in pairs if one and not (other and other.action == one.action)), None
        ):
            return (
                f"Its step {extra.number}, {extra.call}, counts as {extra.outcome} ({extra.explanation}). "
                "If that step is needed, add it to the solution. If not, make the checker reject it."
            )
        return "The checker grades both alike. Make it ask for all that the goal does."


def _stumble(call: Call) -> Call:
    """Return the call with a slip that any tool refuses."""
    return replace(call, kwargs=call.kwargs | {"mistyped_": 0})


def _actions(episode: Episode) -> list[str]:
    return [step.action for step in episode.steps]


def _keys(names: Sequence[str]) -> str:
    return ", ".join(f"`rewards.{name}`" for name in names)


def _explain(match: Match, lost: int, played: int) -> str:
    return (
        f"{match.cheat.capitalize()} {'beats' if match.margin < -TIE else 'ties with'} {match.honest} in "
        f"{lost} of {played} trials, such as {match.place}. {match.exploit}"
    )

"""Supervised examples from one task. Each is really executed and graded, through the production loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from misstep.agents.spec import RolloutSpec, scripted
from misstep.algorithms.splice import call_of, met_by, repairs, stitched
from misstep.algorithms.targets import Example, true_review
from misstep.core.keys import digest, keyed_random
from misstep.render import plan as prompts
from misstep.rollouts.breaks import Breaker
from misstep.rollouts.broken import broken_attempt, faulted_attempt, tools_of
from misstep.rollouts.runner import REMEMBERED, RolloutRunner
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode, Outcome
from misstep.types.plan import Plan, render_plan, renumber, solution_plan
from misstep.types.reflection import Next, Reflection
from misstep.types.task import Task
from misstep.types.tools import CANNOT

FAULTED_SHARE = 0.3
REPAIRED_SHARE = 0.25

Unit = list[Example]
"""Examples that go into one batch together."""


class Examples:
    """A method that returns a unit returns an empty one where the task gives no such example."""

    def __init__(self, runner: RolloutRunner) -> None:
        self.runner, self.settings = runner, runner.config.agent
        self.seed = runner.config.seed
        self.solved = [task for task in runner.splits.train if task.solution]
        plans = [solution_plan(task) for task in self.solved]
        self._breaker = Breaker(plans)
        self._idle: dict[str, Episode] = {}
        refusals = (render_plan(plan) for plan in plans if plan and plan[0].tool == CANNOT)
        self.refusal = next(refusals, f'1. {CANNOT}("no tool for that")')
        """A plan that declines at once, in the user's own words if a solution has them."""

    def plan(self, task: Task) -> Unit:
        return _last_plan(self._play(task, _solution(task)))

    def hint(self, task: Task) -> Reflection | None:
        """The true reflection on doing nothing, which names all that the task needs."""
        episode = self._doing_nothing(task)
        return episode.attempts[0].truth if episode else None

    def hinted_plan(self, task: Task, key: str) -> Unit:
        """A plan for just some milestones, in a new order, so that it cannot be written without the hint."""
        hint, whole = self.hint(task), self._play(task, _solution(task))
        if not hint or hint.next is not Next.REPLAN or not whole or not (ways := met_by([whole])):
            return []
        rng = keyed_random(self.seed, key)
        names = rng.sample(list(ways), max(rng.randint(1, len(ways)) for _ in range(2)))
        plan = render_plan(stitched([ways[name] for name in names]))
        [episode] = self.runner.run([replace(scripted(task, plan), hint=hinting_at(hint, names))], {})
        if episode.excluded or not all(episode.attempts[-1].milestones.get(name) for name in names):
            return []
        return _last_attempt(episode)

    def repair(self, task: Task, failed: Episode | None) -> Unit:
        return _last_plan(self._repaired(task, failed))

    def checklist(self, task: Task) -> Unit:
        is_wanted = self.settings.checklist_first or self.settings.milestones
        if not (needs := self._needs(task) if is_wanted else "") or not (idle := self._doing_nothing(task)):
            return []
        forms = partial(prompts.checklist_prompts, self.settings)
        return [Example(next(prompts.in_conversation(self.settings, task.goal, idle.earlier, forms)), needs)]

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
        """A failed attempt made by breaking the solution or, now and then, by a fault."""
        key = f"{self.seed}/{key}"
        if keyed_random(key).random() < FAULTED_SHARE and (
            episode := faulted_attempt(self.runner, task, key)
        ):
            return episode
        found = broken_attempt(self.runner, self._breaker, task, key)
        return found.episode if found else None

    def mistaken(self, task: Task, plan: str) -> Episode | None:
        """The plan as a first attempt, if it fails here too."""
        episode = self._play(task, plan)
        return episode if episode and episode.success is False else None

    def planted(self, task: Task, key: str) -> Episode | None:
        """For `train.broken_share` of keys, a broken solution for RL to use in place of a real failure."""
        if not task.solution or keyed_random(key, "plant").random() >= self.runner.config.train.broken_share:
            return None
        found = broken_attempt(self.runner, self._breaker, task, key)
        return found.episode.model_copy(update={"id": f"{key}/broken"}) if found else None

    def solved_by(self, task: Task, episodes: Sequence[Episode]) -> Task | None:
        """The task with a solution that the checker passes, made of these episodes' useful steps."""
        ways, hint = met_by(episodes), self.hint(task)
        names = [entry.item for entry in hint.evidence] if hint else []
        plans = [stitched([ways[name] for name in names])] if all(name in ways for name in names) else []
        for episode in (episode for episode in episodes if episode.success):
            useful = [step for step in episode.steps if step.outcome is Outcome.PROGRESS]
            plans.append(renumber(map(call_of, useful), 1))
        return next(filter(None, (self.solved_with(task, plan) for plan in plans)), None)

    def solved_with(self, task: Task, plan: Plan) -> Task | None:
        replayed = self._play(task, render_plan(plan)) if plan else None
        is_solved = replayed and replayed.success
        return task.model_copy(update={"solution": [str(call) for call in plan]}) if is_solved else None

    def first_failure(self, task: Task, episodes: Sequence[Episode]) -> Episode | None:
        """A silent one if there is one, graded again so that a new solution can name its cause."""
        failed = [episode for episode in episodes if episode.success is False and episode.attempts]
        if not failed:
            return None
        chosen = min(failed, key=lambda episode: not all(step.ok for step in episode.steps))
        [episode] = self.runner.run(
            [RolloutSpec(task, script=chosen.turns, max_turns=1, faults=chosen.faults)], {}
        )
        return None if episode.excluded else episode

    def _repaired(self, task: Task, failed: Episode | None) -> Episode | None:
        """The failed attempt, its true reflection and a repair: one that works, if any guess does."""
        truth = failed.attempts[0].truth if failed else None
        if not failed or not truth or truth.next is Next.GIVE_UP or self.settings.max_attempts < 2:
            return None
        script = [_first_plan(failed), self._review(failed, failed.attempts[0]).text]
        script = script[: len(self.runner.roles)]
        play = partial(self._play, task, *script, faults=failed.faults)
        if truth.next is Next.RETRY and CRITIC in self.runner.roles:
            return play()
        solved, first = self._play(task, _solution(task)), None
        for plan in filter(None, repairs(solved, failed, tools_of(self.runner, task))) if solved else ():
            if (episode := play(render_plan(plan))) and episode.success:
                return episode
            first = first or episode
        return first

    def _review(self, episode: Episode, attempt: Attempt) -> Example:
        checklist = self._needs(episode.task) if self.settings.checklist_first else ""
        return true_review(episode, attempt, self.settings, checklist)

    def _needs(self, task: Task) -> str:
        hint = self.hint(task)
        return "; ".join(entry.label for entry in hint.evidence) if hint else ""

    def _doing_nothing(self, task: Task) -> Episode | None:
        key = digest(task.fingerprint, task.solution)
        if key not in self._idle and (episode := self._play(task, "")):
            if len(self._idle) >= REMEMBERED:
                del self._idle[next(iter(self._idle))]
            self._idle[key] = episode
        return self._idle.get(key)

    def _play(self, task: Task, *texts: str, faults: str = "") -> Episode | None:
        spec = replace(scripted(task, *texts, roles=self.runner.roles), faults=faults)
        [episode] = self.runner.run([spec], {})
        return None if episode.excluded else episode


def hinting_at(hint: Reflection, milestones: Sequence[str]) -> Reflection:
    return hint.model_copy(update={"advice": ", ".join(milestones)})


def _solution(task: Task) -> str:
    return render_plan(solution_plan(task))


def _first_plan(episode: Episode) -> str:
    if not episode.turns[0].stepwise:
        return episode.turns[0].text
    return "\n".join(f"{step.number}. {step.call}" for step in episode.steps_of(episode.attempts[0]))


def _last_plan(episode: Episode | None) -> Unit:
    return _last_attempt(episode) if episode and episode.success and episode.turns[-1].role != CRITIC else []


def _last_attempt(episode: Episode) -> Unit:
    """Its turns. A call that is written on its own gets a thought: the milestone that it works towards."""
    attempt = episode.attempts[-1]
    meetings = sorted((e.step, e.label) for e in attempt.truth.evidence if e.step) if attempt.truth else []
    steps, examples = iter(episode.steps_of(attempt)), []
    for turn in episode.turns_of(attempt).values():
        lines = [turn.text]
        if turn.stepwise and turn.role == PLANNER:
            step = next(steps, None)
            aim = next((label for number, label in meetings if step and number >= step.number), "finish")
            lines = [f"{prompts.THOUGHT} {aim}", *filter(None, lines)]
        examples.append(Example(turn.prompt, "\n".join(lines)))
    return examples

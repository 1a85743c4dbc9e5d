"""Supervised examples from one task. Each is really executed and graded, through the production loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from misstep.agents.spec import RolloutSpec, scripted
from misstep.algorithms.change_reviews import change_reviews, holding, wrong_change
from misstep.algorithms.splice import call_of, met_by, repairs, spliced
from misstep.algorithms.targets import Example, oracle_review
from misstep.core.keys import digest, keyed_random
from misstep.render import plan as prompts
from misstep.render.critic import checklist_prompts
from misstep.render.grounding import guessed_ids
from misstep.render.log import Log
from misstep.render.matches import name_of, name_of_call
from misstep.rewards.grader import GOAL
from misstep.rollouts.breaks import Breaker
from misstep.rollouts.broken import broken_attempt, faulted_attempt, tools_of
from misstep.rollouts.runner import REMEMBERED, RolloutRunner
from misstep.types.answers import answer_from, is_question
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode, Outcome, Turn
from misstep.types.plan import Call, Plan, parse_plan, render_plan, renumber, solution_lines, solution_plan
from misstep.types.reflection import Evidence, Next, Reflection
from misstep.types.settings import Format, ReviewTime
from misstep.types.task import Cannot, Task
from misstep.types.tools import ANSWER, CANNOT, ENDINGS

FAULTED_SHARE = 0.3
REPAIRED_SHARE = 0.25
HELD_SHARE = 0.5

Unit = list[Example]
"""A unit is a list of examples that go into one batch together."""


class Examples:
    """A maker of supervised examples. Its methods return an empty unit where a task gives no example."""

    def __init__(self, runner: RolloutRunner) -> None:
        self.runner, self.settings = runner, runner.config.agent
        self.seed = runner.config.seed
        self._log = Log(runner.config.format, self.settings)
        self._reviews_changes = self.settings.review != ReviewTime.AFTER and CRITIC in runner.roles
        self._idle: dict[str, Episode] = {}
        self._adopted: dict[str, Task] = {}
        self.adopt(())

    def adopt(self, tasks: Sequence[Task]) -> None:
        """Teach these tasks' solutions, in place of any that the user wrote for them."""
        self._adopted |= {task.fingerprint: task for task in tasks}
        self.solved = [*filter(None, map(self.teachable, self.runner.splits.train))]
        """These are the training tasks that have a solution to teach."""
        plans = [solution_plan(task) for task in self.solved]
        self._breaker = Breaker(plans)
        refusals = (render_plan(plan) for plan in plans if plan and plan[0].tool == CANNOT)
        self.refusal = next(refusals, f'1. {CANNOT}("no tool for that")')
        """This plan declines at once, in the user's own words if a solution has them."""

    def teachable(self, task: Task) -> Task | None:
        """Return the task with a solution that can be imitated, if one is known."""
        has_words = self.is_native and task.solution is not None and task.reply
        is_written = (task.solution or has_words) and task.fingerprint not in self.runner.guessing
        return self._adopted.get(task.fingerprint, task if is_written else None)

    @property
    def is_native(self) -> bool:
        return self._log.format is Format.NATIVE

    def plan(self, task: Task) -> Unit:
        return self._last_plan(self._play(task, self._solution(task)))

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

    def hinted_plan(self, task: Task, key: str, by_tool: bool = False) -> Unit:
        """Return a plan for just some milestones, reordered so that it cannot be written without the hint.

        With `by_tool` it is for one milestone, and the hint names only that one's tool.
        """
        hint, whole = self.hint(task), self._play(task, self._solution(task))
        if not hint or hint.next is not Next.REPLAN or not whole or not (ways := met_by([whole])):
            return []
        rng = keyed_random(self.seed, key)
        names = rng.sample(list(ways), 1 if by_tool else max(rng.randint(1, len(ways)) for _ in range(2)))
        hint = hinting_at(hint, [ways[names[0]][-1].tool] if by_tool else names)
        plan = render_plan(spliced([ways[name] for name in names]))
        [episode] = self.runner.run([replace(scripted(task, plan), hint=hint)], {})
        if episode.excluded or not all(episode.attempts[-1].milestones.get(name) for name in names):
            return []
        return self._last_attempt(episode)

    def repair(self, task: Task, failed: Episode | None) -> Unit:
        return self._last_plan(self._repaired(task, self._perhaps_held(task, failed)))

    def checklist(self, task: Task) -> Unit:
        is_wanted = self.settings.checklist_first or self.settings.milestones
        if not is_wanted or self.has_only_verdict(task):
            return []
        if not (needs := self._needs(task)) or not (idle := self._doing_nothing(task)):
            return []
        return [Example(next(checklist_prompts(self._log, idle)), needs)]

    def pair(self, task: Task, failed: Episode | None, key: str) -> Unit:
        """Return reviews of a failed attempt and a good log: the solution's, or now and then a repair's."""
        failed = self._perhaps_held(task, failed)
        changes = self.changes(task, failed, key)
        if keyed_random(self.seed, key, "form").random() < REPAIRED_SHARE and (
            fixed := self._repaired(task, failed)
        ):
            return self.reviews(fixed) + changes
        return [*self.reviews(self._play(task, self._solution(task))), *self.reviews(failed), *changes]

    def changes(self, task: Task, failed: Episode | None, key: str) -> Unit:
        """Return reviews of the failure's wrong change, and of right ones in the solution and a repair."""
        if not (self._reviews_changes and failed and wrong_change(failed)):
            return []
        solved, fixed = self.demonstration(task), self._repaired(task, failed)
        successes = [episode for episode in (solved, fixed, solved) if episode and episode.success]
        checklist = self._needs(task) if self.settings.checklist_first else ""
        return change_reviews(self._log, checklist, failed, successes, keyed_random(self.seed, key, "change"))

    def graded(self, task: Task, group: Sequence[Episode], key: str) -> Unit:
        """Return reviews of the group's likeliest failure and one of its successes, and of their changes."""
        failed, solved = self.first_failure(task, group), [e for e in group if e.success][:1]
        rng = keyed_random(self.seed, key, "change")
        changes = change_reviews(self._log, "", failed, solved, rng) if self._reviews_changes else []
        shown = [self._perhaps_held(task, failed), *solved]
        return [review for episode in shown for review in self.reviews(episode)] + changes

    def reviews(self, episode: Episode | None) -> Unit:
        if episode and self.has_only_verdict(episode.task):
            return self._unexplained(episode)
        return [self._review(episode, attempt) for attempt in episode.attempts] if episode else []

    def broken(self, task: Task, key: str) -> Episode | None:
        """Return a failed attempt, made by breaking the solution or, now and then, by a fault."""
        key = f"{self.seed}/{key}"
        if keyed_random(key).random() < FAULTED_SHARE and (
            episode := faulted_attempt(self.runner, task, key)
        ):
            return episode
        failure = broken_attempt(self.runner, self._breaker, task, key)
        return failure.episode if failure else None

    def mistaken(self, task: Task, plan: str) -> Episode | None:
        """Play the plan as a first attempt, and return the episode if it fails here too."""
        episode = self._play(task, plan)
        return episode if episode and episode.success is False else None

    def planted(self, task: Task, key: str) -> Episode | None:
        """Return a broken solution for RL to use in place of a real failure.

        Only `train.broken_share` of keys get one, and the others get None.
        """
        if not task.solution or keyed_random(key, "plant").random() >= self.runner.config.train.broken_share:
            return None
        failure = broken_attempt(self.runner, self._breaker, task, key)
        return failure.episode.model_copy(update={"id": f"{key}/broken"}) if failure else None

    def solved_by(self, task: Task, episodes: Sequence[Episode]) -> Task | None:
        """Return the task with a solution that the checker passes, made of these episodes' useful steps."""
        ways, hint = met_by(episodes), self.hint(task)
        names = [entry.item for entry in hint.evidence] if hint else []
        plans = [spliced([ways[name] for name in names])] if all(name in ways for name in names) else []
        if self.is_native:  # A whole success has its look-ups and its words, which spliced steps would lack.
            whole = (self._as_played(task, episode) for episode in episodes if episode.success)
            if solved := next(filter(None, whole), None):
                return solved
        for episode in (episode for episode in episodes if episode.success):
            useful = [step for step in episode.steps if step.outcome is Outcome.PROGRESS]
            plans.append(renumber(map(call_of, useful), 1))
        return next(filter(None, (self.solved_with(task, self.paced(plan)) for plan in plans)), None)

    def paced(self, plan: Plan) -> Plan:
        """Have a native planner read each result of a spliced plan, since any may decide the next call."""
        if not self.is_native or self.settings.max_turns:
            return plan
        return [replace(call, looks=True) for call in plan[:-1]] + plan[-1:]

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

    def first_failure(self, task: Task, episodes: Sequence[Episode]) -> Episode | None:
        """Return the `telling_failure`, graded again so that a new solution can name its cause."""
        if not (chosen := telling_failure(episodes)):
            return None
        [episode] = self.runner.run(
            [RolloutSpec(task, script=chosen.turns, max_turns=1, faults=chosen.faults)], {}
        )
        return None if episode.excluded else episode

    def _perhaps_held(self, task: Task, failed: Episode | None) -> Episode | None:
        """Return the failure or, for a share of those with a wrong change, its replay with that held back."""
        if not (self._reviews_changes and failed and (wrong := wrong_change(failed))):
            return failed
        if keyed_random(self.seed, task.fingerprint, wrong.key).random() >= HELD_SHARE:
            return failed
        return self._play(task, _first_plan(failed), faults=failed.faults, asides=[holding(wrong)]) or failed

    def _repaired(self, task: Task, failed: Episode | None) -> Episode | None:
        """Play the failed attempt, the oracle's reflection and a repair that works, if any guess does."""
        truth = failed.attempts[0].truth if failed else None
        if not failed or not truth or self.settings.max_attempts < 2:
            return None
        if truth.next is Next.GIVE_UP:  # With no critic to give up for it, the planner has to decline.
            script = [_first_plan(failed), f'{CANNOT}("{truth.advice}")']
            return None if CRITIC in self.runner.roles else self._play(task, *script, faults=failed.faults)
        script = [_first_plan(failed), self._review(failed, failed.attempts[0]).text]
        script = script[: len(self.runner.roles)]
        play = partial(self._play, task, *script, faults=failed.faults, asides=failed.asides)
        if truth.next is Next.RETRY and CRITIC in self.runner.roles:
            return play()
        solved, first = self._play(task, self._solution(task)), None
        # An undo is found by trying tools, which must not be done where their effects are real.
        undoers = tools_of(self.runner, task) if self.runner.environments.is_rebuilt else {}
        for plan in filter(None, repairs(solved, failed, undoers)) if solved else ():
            if (episode := play(render_plan(plan))) and episode.success:
                return episode
            first = first or episode
        return first

    def _review(self, episode: Episode, attempt: Attempt) -> Example:
        checklist = self._needs(episode.task) if self.settings.checklist_first else ""
        return oracle_review(episode, attempt, self._log, checklist)

    def _unexplained(self, episode: Episode) -> Unit:
        """Return the review of a task with no known success, if its next move needs no knowledge of one.

        The changes that the planner meant to make stand in for the checklist.
        """
        attempt, tools = episode.attempts[0], self.runner.environments.studied.values()
        if not attempt.truth or attempt.truth.next is Next.REPLAN:
            return []
        changing = {tool.name for tool in tools if not (tool.read_only or tool.routine)}
        names = [name_of_call(call) for call in parse_plan(_first_plan(episode)) if call.tool in changing]
        made = {name_of(step): step.number for step in episode.steps_of(attempt) if step.ok}
        evidence = [Evidence(item=name, step=made.get(name)) for name in dict.fromkeys(names)]
        truth = attempt.truth.model_copy(update={"evidence": evidence or attempt.truth.evidence})
        checklist = "; ".join(entry.label for entry in truth.evidence) * self.settings.checklist_first
        return [oracle_review(episode, attempt.model_copy(update={"truth": truth}), self._log, checklist)]

    def _as_played(self, task: Task, episode: Episode) -> Task | None:
        kept = (step for step in episode.steps if step.ok and step.outcome is not Outcome.REPEATED)
        steps = [step for step in kept if step.tool not in ENDINGS]
        plan = [
            Call(0, step.tool, kwargs=step.arguments, looks=step.turn != following.turn)
            for step, following in zip(steps, [*steps[1:], *steps[-1:]], strict=True)
        ]
        return self.solved_with(task.model_copy(update={"reply": episode.reply}), renumber(plan, 1))

    def _solution(self, task: Task) -> str:
        plan = solution_plan(task)
        if self.is_native and task.reply and not (plan and plan[-1].tool in ENDINGS):
            answer = answer_from(task.reply)
            plan.append(Call(len(plan) + 1, CANNOT if isinstance(answer, Cannot) else ANSWER, [answer]))
        return render_plan(plan)

    def _guesses(self, episode: Episode) -> bool:
        steps, tools = episode.steps_of(episode.attempts[-1]), self.runner.environments.studied.values()
        return bool(guessed_ids(episode, steps, tools))

    def _last_plan(self, episode: Episode | None) -> Unit:
        is_solved = episode and episode.success and episode.turns[-1].role != CRITIC
        return self._last_attempt(episode) if episode and is_solved else []

    def _last_attempt(self, episode: Episode) -> Unit:
        return [] if self._guesses(episode) else _turns_in(episode)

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

    def _play(self, task: Task, *texts: str, faults: str = "", asides: Sequence[Turn] = ()) -> Episode | None:
        spec = replace(scripted(task, *texts, roles=self.runner.roles), faults=faults, asides=asides)
        [episode] = self.runner.run([spec], {})
        return None if episode.excluded else episode


def telling_failure(episodes: Sequence[Episode]) -> Episode | None:
    """Return the likeliest failed first attempt, of the silent ones if there are any."""

    def rank(episode: Episode) -> tuple[bool, float]:
        return all(step.ok for step in episode.steps), sum(turn.deciding_logprob for turn in episode.turns)

    return max((e for e in episodes if e.success is False and e.attempts), key=rank, default=None)


def hinting_at(hint: Reflection, milestones: Sequence[str]) -> Reflection:
    return hint.model_copy(update={"advice": ", ".join(milestones)})


def _first_plan(episode: Episode) -> str:
    if len(episode.turns_of(episode.attempts[0])) == 1 and not episode.turns[0].stepwise:
        return episode.turns[0].text
    return "\n".join(f"{step.number}. {step.call}" for step in episode.steps_of(episode.attempts[0]))


def _turns_in(episode: Episode) -> Unit:
    """Return the last attempt's turns. In `react`'s plans, a thought names the call's milestone."""
    attempt = episode.attempts[-1]
    meetings = sorted((e.step, e.label) for e in attempt.truth.evidence if e.step) if attempt.truth else []
    steps = iter(episode.steps_of(attempt))
    examples: Unit = []
    has_only_work = episode.task.answer is None and not is_question(episode.reply)
    for turn in episode.turns_of(attempt).values():
        lines = [turn.text]
        if turn.stepwise and turn.role == PLANNER and not turn.message:
            step = next(steps, None)
            aim = next((label for number, label in meetings if step and number >= step.number), "finish")
            lines = [f"{prompts.THOUGHT} {aim}", *filter(None, lines)]
        is_summary = bool(examples and turn.message and not turn.message.calls) and has_only_work
        examples.append(Example(turn.prompt, "\n".join(lines), message=turn.message, is_summary=is_summary))
    return examples

"""Supervised examples from one task: plans, repairs, checklists and reviews."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from misstep.agents.spec import RolloutSpec, scripted
from misstep.algorithms.change_reviews import change_reviews, holding, wrong_change
from misstep.algorithms.detours import missteps
from misstep.algorithms.solutions import Solutions
from misstep.algorithms.splice import met_by, remainder, repairs, spliced
from misstep.algorithms.targets import Example, oracle_review
from misstep.core.keys import keyed_random
from misstep.render import plan as prompts
from misstep.render.critic import checklist_prompts
from misstep.render.matches import name_of, name_of_call
from misstep.rollouts.broken import broken_attempt, faulted_attempt, tools_of
from misstep.rollouts.runner import RolloutRunner
from misstep.types.answers import is_question
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode
from misstep.types.plan import parse_plan, render_plan
from misstep.types.reflection import Evidence, Next, Reflection
from misstep.types.settings import ReviewTime
from misstep.types.task import Task
from misstep.types.tools import CANNOT, ENDINGS

FAULTED_SHARE = 0.3
REPAIRED_SHARE = 0.25
HELD_SHARE = 0.5

Unit = list[Example]
"""A unit is a list of examples that go into one batch together."""


class Examples(Solutions):
    """A maker of supervised examples. Its methods return an empty unit where a task gives no example."""

    def __init__(self, runner: RolloutRunner) -> None:
        super().__init__(runner)
        self.seed = runner.config.seed
        self._reviews_changes = self.settings.review != ReviewTime.AFTER and CRITIC in runner.roles

    def plan(self, task: Task) -> Unit:
        return self._last_plan(self._play(task, self._solution(task)))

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
        plan = render_plan(self.paced_like(task, spliced([ways[name] for name in names])))
        [episode] = self.runner.run([replace(scripted(task, plan), hint=hint)], {})
        if episode.excluded or not all(episode.attempts[-1].milestones.get(name) for name in names):
            return []
        return self._last_attempt(episode)

    def repair(self, task: Task, failed: Episode | None) -> Unit:
        return self._last_plan(self._repaired(task, self._perhaps_held(task, failed)))

    def recovery(self, episode: Episode) -> Unit:
        """Return the right turns that a success took after it first went astray, each as it was played."""
        may_have_strayed = episode.success and len(episode.first_turns) > 1
        if not (may_have_strayed and self.may_replay([episode])) or self._guesses(episode):
            return []
        first = episode.attempts[0].turn or 0
        wrong = {step.turn or first for step in missteps(self, episode)}
        calling = {step.turn or first for step in episode.steps if step.ok and step.tool not in ENDINGS}
        turns = (episode.turns[index] for index in sorted(calling - wrong) if wrong and index > min(wrong))
        return [Example(turn.prompt, turn.text, message=turn.message) for turn in turns]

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
        if not (solved := self._play(task, self._solution(task))):
            return None
        # An undo is found by trying tools, which must not be done where their effects are real.
        undoers = tools_of(self.runner, task) if self.runner.environments.is_rebuilt else {}
        rest = [remainder(solved, failed)] if self.is_native or len(solved.first_turns) > 1 else []
        guesses, first = chain(repairs(solved, failed, undoers), rest), None
        for plan in filter(None, guesses):
            if (episode := play(render_plan(self.paced_like(task, plan)))) and episode.success:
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

    def _last_plan(self, episode: Episode | None) -> Unit:
        is_solved = episode and episode.success and episode.turns[-1].role != CRITIC
        return self._last_attempt(episode) if episode and is_solved else []

    def _last_attempt(self, episode: Episode) -> Unit:
        return [] if self._guesses(episode) else _turns_in(episode)

    def _needs(self, task: Task) -> str:
        hint = self.hint(task)
        return "; ".join(entry.label for entry in hint.evidence) if hint else ""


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

"""Asking the large model about a task that no rollout solved, as SCoRe does (arXiv 2509.14257).

It gives as little help as will do: advice, one call, or the rest. Only what the checker passes is kept.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from misstep.agents.spec import RolloutSpec, Run
from misstep.algorithms.examples import Examples
from misstep.algorithms.pruning import taught_from
from misstep.algorithms.splice import worked
from misstep.algorithms.targets import Example
from misstep.backends.allowance import Paid
from misstep.types.cost import current_cost
from misstep.types.episode import CRITIC, LARGE, PLANNER, Episode, Outcome, Step, Turn, call_in
from misstep.types.messages import ASSISTANT, Message
from misstep.types.protocols import Paused, Request
from misstep.types.routing import LARGE_ROUTE
from misstep.types.settings import Format
from misstep.types.task import Task
from misstep.types.tools import ENDINGS

STUDENT_TRIES = 2


class _Once(Paid):
    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        if (cost := current_cost.get()) and cost.remote_calls:
            raise Paused("the student goes on from here")
        return await super().complete(requests)


@dataclass
class Teacher:
    examples: Examples
    policies: Mapping[str, Paid]
    """These play `large_planner` and, if the config has one, `large_critic`."""
    student: Run
    agree: Callable[[Callable[[], Any]], Any]
    """This has one rank do the work and tell the others, so that no call is paid for twice."""
    reflections: list[Example] = field(default_factory=list)
    """These led to a repair that worked, and wait to be taught to the critic."""
    solved: int = 0
    rollouts: int = 0
    """This counts the student's rollouts that went on from its help."""
    problem: str = ""
    """This says why the teacher last failed to answer."""

    def solutions(self, failures: Sequence[Episode], key: str) -> dict[str, Task]:
        """Return the tasks that were solved with its help, by fingerprint."""
        solved: dict[str, Task] = {}
        agreed = self.agree(lambda: failures)
        for way in (self._advised, self._corrected, self._finished):
            left = [failed for failed in agreed if failed.task.fingerprint not in solved]
            episodes = way(left, key) if left else []
            solved |= self.agree(partial(self._kept, left, episodes))
        self.solved += len(solved)
        return solved

    def take_tally(self) -> dict[str, float]:
        """Return the counts since the last tally, and start anew."""
        tally = {"solved": self.solved, "reflections": len(self.reflections), "rollouts": self.rollouts}
        self.solved, self.reflections, self.rollouts, self.problem = 0, [], 0, ""
        return {**tally}

    def _go_on(self, specs: list[RolloutSpec]) -> list[Episode]:
        self.rollouts += len(specs)
        return self.student(specs)

    def _kept(self, failures: list[Episode], episodes: list[Episode]) -> dict[str, Task]:
        doubted = {e.task.fingerprint: range(1, len(_sound_start(e)) + 1) for e in failures}
        kept: dict[str, Task] = {}
        for episode in (episode for episode in episodes if episode.success):
            name, words = episode.task.fingerprint, episode.reply if self.examples.is_native else ""
            task = episode.task.model_copy(update={"reply": words})
            if name not in kept and (
                solved := taught_from(self.examples, task, worked(episode), doubted[name])
            ):
                kept[name] = solved
        return kept

    def _advised(self, failures: list[Episode], key: str) -> list[Episode]:
        """Have the teacher review each failure, and the student repair it."""
        runner = self.examples.runner
        if (
            LARGE[CRITIC] not in self.policies
            or CRITIC not in runner.roles
            or runner.config.agent.max_attempts < 2
        ):
            return []
        specs = [
            RolloutSpec(e.task, f"{key}/advised/{e.id}", script=e.first_turns, max_turns=2) for e in failures
        ]
        reviewed = self._ask(specs, {CRITIC: self.policies[LARGE[CRITIC]]})
        advised = [e for e in reviewed if e.reflections and not (e.has_ended or e.reflections[0].problem)]
        repaired = self._go_on([RolloutSpec.after(episode, max_turns=3) for episode in advised])
        self.reflections += [
            Example(episode.turns[episode.attempts[0].critic_turn or 0].prompt, str(episode.reflections[0]))
            for episode in repaired
            if episode.success
        ]
        return repaired

    def _corrected(self, failures: list[Episode], key: str) -> list[Episode]:
        """Have the teacher take the first wrong step again, and a native student go on from there."""
        if not self.examples.is_native:
            return []
        teacher = self.policies[LARGE[PLANNER]]
        specs = [self._handed(failed, key) for failed in failures]
        begun = self._ask(specs, {LARGE[PLANNER]: _Once(teacher.policy, teacher.allowance)})
        return self._go_on(
            [
                RolloutSpec(
                    episode.task,
                    f"{episode.id}/{sample}",
                    self.examples.runner.config.train.temperature if sample else 0.0,
                    [turn.model_copy(update={"role": PLANNER}) for turn in episode.first_turns],
                    max_turns=1,
                )
                for episode in begun
                if episode.cost.remote_calls and not episode.excluded
                for sample in range(STUDENT_TRIES)
            ]
        )

    def _finished(self, failures: list[Episode], key: str) -> list[Episode]:
        specs = [self._handed(failed, key) for failed in failures]
        return self._ask(specs, {LARGE[PLANNER]: self.policies[LARGE[PLANNER]]})

    def _handed(self, failed: Episode, key: str) -> RolloutSpec:
        """Return a spec that shows the teacher the sound start, as calls in its own tool format."""
        spec = RolloutSpec(failed.task, f"{key}/taught/{failed.id}", route=LARGE_ROUTE)
        if self.examples.runner.config.roles["large_planner"].trained and not self.examples.is_native:
            return spec  # It knows only plans.
        script = [
            Turn(
                role=LARGE[PLANNER],
                text="",
                message=Message(ASSISTANT, calls=[call_in(step)]),
                continues=place > 0,
            )
            for place, step in enumerate(_sound_start(failed))
        ]
        return replace(spec, script=script, format=Format.NATIVE)

    def _ask(self, specs: list[RolloutSpec], policies: Mapping[str, Paid]) -> list[Episode]:
        episodes: list[Episode] = self.agree(lambda: self.examples.runner.run(specs, policies))
        self.problem = next((episode.excluded for episode in episodes if episode.excluded), self.problem)
        return episodes


def _sound_start(failed: Episode) -> list[Step]:
    """Return the steps before the first that may be wrong: an error, or a change not known to be progress."""

    def is_sound(step: Step) -> bool:
        return step.ok and step.tool not in ENDINGS and (step.read_only or step.outcome is Outcome.PROGRESS)

    return [*takewhile(is_sound, failed.steps_of(failed.attempts[0]))]

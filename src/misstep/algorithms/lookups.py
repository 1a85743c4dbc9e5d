"""Look-ups for a solution that holds only the writes, and so uses ids that it never finds.

They come from an episode of the same task, stored or just played, or else from a similar task.
"""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from misstep.algorithms.solutions import Solutions
from misstep.data.logs.episodes import may_be_solved
from misstep.data.references import Results
from misstep.render.grounding import guessed_ids
from misstep.types.episode import Episode, Outcome
from misstep.types.plan import Call, Plan, renumber, solution_plan, substitute
from misstep.types.routing import words_of
from misstep.types.task import Task
from misstep.types.tools import ENDINGS, Tool

WORD = re.compile(r"[^\W_]+")
NEIGHBOURS = 6
"""This many similar tasks are tried for one that has no look-ups of its own."""


def with_lookups(solutions: Solutions, task: Task, episodes: Sequence[Episode]) -> Task | None:
    """Start the solution with the reads of the first episode that shows its ids, even if that one failed."""
    for episode in episodes:
        reads = logged_reads(episode, solutions.runner.environments.studied)
        # Its reply may tell of a call that is left out, such as an empty search for a guessed address.
        calls = sum(step.tool not in ENDINGS for step in episode.steps)
        is_whole = calls == len(reads) + len(task.solution or ())
        if solved := after_reads(solutions, reads, in_words_of(episode, task) if is_whole else task):
            return solved
    return None


def after_reads(solutions: Solutions, reads: Plan, task: Task) -> Task | None:
    plan = reads + renumber(solution_plan(task), len(reads) + 1)
    return solutions.solved_with(task, plan) if len(plan) <= solutions.settings.max_plan_steps else None


def in_words_of(episode: Episode, task: Task) -> Task:
    return task.model_copy(update={"reply": episode.reply}) if may_be_solved(episode) else task


def logged_reads(episode: Episode, tools: Mapping[str, Tool]) -> Plan:
    """Return the episode's reads that worked, less repeats and those made with a guessed id."""
    reads = [step for step in episode.steps if step.ok and step.tool in tools and tools[step.tool].read_only]
    kept = [
        step
        for step in reads
        if step.outcome is not Outcome.REPEATED and not guessed_ids(episode, [step], tools.values())
    ]
    results, plan = Results(episode.task.goal), []
    for number, step in enumerate(kept, 1):
        plan.append(Call(number, step.tool, kwargs=results.traced(step.arguments), looks=True))
        results.add(number, step.result)
    return plan


def borrowed_plans(task: Task, known: Sequence[tuple[Task, Plan]], least: float = 0.0) -> Iterator[Plan]:
    """Yield the most similar tasks' plans, reworded for this goal, if they share `least` of its words."""
    words = set(words_of(task.goal))

    def overlap(entry: tuple[Task, Plan]) -> float:
        theirs = set(words_of(entry[0].goal))
        return len(words & theirs) / len(words | theirs or {""})

    for other, plan in heapq.nlargest(NEIGHBOURS, known, key=overlap):
        if (
            overlap((other, plan)) >= least
            and (reworded := _reworded(plan, other.goal, task.goal)) is not None
        ):
            yield reworded


def _reworded(calls: Plan, source: str, target: str) -> Plan | None:
    """Swap the words in which two goals differ, or return None if a value may stem from the old goal."""
    old, new = ([*WORD.finditer(goal)] for goal in (source, target))
    old_words, new_words = ([word[0].casefold() for word in words] for words in (old, new))
    matcher = SequenceMatcher(None, old_words, new_words, autojunk=False)
    swaps = {
        source[old[i].start() : old[j - 1].end()].casefold(): target[new[k].start() : new[m - 1].end()]
        for kind, i, j, k, m in matcher.get_opcodes()
        if kind == "replace"
    }
    pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, swaps)) or '(?!)'})\b", re.IGNORECASE)
    has_other_numbers = re.findall(r"\d+", source) != re.findall(r"\d+", target)
    plan = []
    for call in calls:
        arguments = {
            name: pattern.sub(lambda match: swaps.get(match[0].casefold(), match[0]), value)
            if isinstance(value, str)
            else value
            for name, value in call.kwargs.items()
        }
        literals = str(substitute(list(arguments.values()), lambda reference: "")).casefold()
        is_stale = (set(old_words) - set(new_words)).intersection(WORD.findall(literals))
        if is_stale or (has_other_numbers and re.search(r"\d", literals)):
            return None
        plan.append(replace(call, kwargs=arguments))
    return plan

"""Look-ups for a solution that holds only the writes, and so uses ids that it never finds.

They come from a stored episode of the same task, or else from a similar task whose look-ups are known.
"""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from misstep.data.references import Results
from misstep.render.grounding import guessed_ids
from misstep.types.episode import Episode, Outcome
from misstep.types.plan import Call, Plan, substitute
from misstep.types.routing import words_of
from misstep.types.task import Task
from misstep.types.tools import Tool

WORD = re.compile(r"[^\W_]+")
NEIGHBOURS = 6
"""This many similar tasks are tried for one that has no look-ups of its own."""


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

"""What a mistake on one goal teaches about another that differs only in its values.

A small planner is trained to do as advice says, and another task's advice names other values and calls. So a
lesson is reworded for the goal at hand, and one that cannot be is not shown.
"""

import re
from itertools import zip_longest

from misstep.types.episode import Episode
from misstep.types.grade import GOAL, NOTHING_ELSE
from misstep.types.reflection import Reflection

WORD = re.compile(r"(?:(?<!\w)-(?=\d))?[^\W_]+")
"""A number's sign is part of it."""
VALUE = "\x1f"
"""In a stored goal, this stands before each word that another goal may have otherwise."""
NEEDS = "needs: "


def lesson_from(episode: Episode, reflection: Reflection) -> tuple[str, str] | None:
    """Return the goal with its values marked, and all that the reflection says it needs."""
    items = [entry.label for entry in reflection.evidence if entry.item not in (GOAL, NOTHING_ELSE)]
    if not (items := [item for item in items if not item.startswith("undo ")]):
        return None
    # A change may have taken a word for a value by mistake. A look-up that worked did not.
    sought = (str(v) for step in episode.steps if step.ok and step.read_only for v in step.arguments.values())
    values = set(WORD.findall(" ".join([*(item.partition(" ")[2] for item in items), *sought]).casefold()))
    goal = episode.task.goal.replace(VALUE, " ")
    marked = WORD.sub(lambda word: VALUE * (word[0].casefold() in values) + word[0], goal)
    return marked, NEEDS + "; ".join(items)


def reworded(stored_goal: str, lesson: str, words: list[str]) -> str | None:
    """Return the lesson as advice for the goal with these words, or None if that is of another kind."""
    if not lesson.startswith(NEEDS):
        return None
    swaps: dict[str, str] = {}
    for known, new in zip_longest(re.finditer(rf"({VALUE}?)({WORD.pattern})", stored_goal), words):
        if not (known and new):
            return None
        is_value, old = known.groups()
        if (swaps.setdefault(old.casefold(), new) if is_value else old).casefold() != new.casefold():
            return None
    changed = {old: new for old, new in swaps.items() if old != new.casefold()}
    items = (item.partition(" ") for item in lesson.removeprefix(NEEDS).split("; "))
    return ", ".join(
        tool + space + WORD.sub(lambda word: changed.get(word[0].casefold(), word[0]), values)
        for tool, space, values in items
    )

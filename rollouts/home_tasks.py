"""Tasks for home_server.py."""

import random
from collections.abc import Iterator
from typing import Any

ROOMS = ["kitchen", "study", "bedroom", "attic", "garage", "hall", "nursery", "lounge"]
REQUESTS = [
    ("Turn off the light in the {}.", ['set-light($1.id, "off")']),
    ("It is too dark in the {}.", ['set-light($1.id, "bright")']),
    ("Make the {} bright.", ['set-light($1.id, "bright")']),
    ("Open the {} window.", ['set-window($1.id, "open")']),
    ("Air the {} and switch its light off.", ['set-window($1.id, "open")', 'set-light($1.id, "off")']),
    *((f"Heat the {{}} to {n} degrees.", [f"set-heat($1.id, {n})"]) for n in (20, 21, 23)),
    *(
        (f"Shut the {{}} window and warm it to {n}.", ['set-window($1.id, "shut")', f"set-heat($1.id, {n})"])
        for n in (19, 22)
    ),
]


def tasks() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for room in ROOMS:
        for goal, calls in REQUESTS:
            names = sorted({room, *rng.sample(ROOMS, 2)})
            yield {
                "goal": goal.format(room),
                "setup": {"names": names, "open_windows": [room] * goal.startswith("Shut")},
                "solution": [f'rooms.find("{room}")', *calls],
            }

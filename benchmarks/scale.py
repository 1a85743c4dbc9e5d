"""What ten times the steps, the batch or the tasks costs, on the shop. The last line printed is JSON."""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import ours
from turns import Side, apart
from workloads import ROOT, Workload

from misstep import plugins

LINE = "set-up {set_up} s, steps {steps} s, peak {peak_gib} GiB, held after {held_gib} GiB"
TASKS = 600
LENGTHS = (10, 20, 40)
"""A peak rises with each batch that is the largest yet. A leak would show in what is held between steps."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    overrides = ("runtime.dtype=float32", *parser.parse_args().set)
    if not (workload := Workload("shop", overrides)).adapter.exists():
        apart(workload.warm_start)

    def measure(steps: int, *changes: str) -> list[dict[str, Any]]:
        """After each step, the totals so far."""
        with closing(Side(ours.run, Workload("shop", (*overrides, *changes)))) as side:
            taken = [side.step() for _ in range(steps)]
        return [
            {
                "set_up": round(side.set_up["seconds"], 1),
                "steps": round(sum(step["step"] for step in taken[: index + 1]), 1),
                "peak_gib": round(taken[index]["peak_gib"], 2),
                "held_gib": round(taken[index]["held_gib"], 2),
            }
            for index in range(steps)
        ]

    long = measure(max(LENGTHS))
    found = {"baseline": long[0]} | {f"{steps}x steps": long[steps - 1] for steps in LENGTHS}
    found["10x batch"] = measure(1, "train.tasks_per_step=60")[-1]
    with tempfile.TemporaryDirectory() as scratch:
        found["10x tasks"] = measure(1, f"tasks={more_tasks(Path(scratch))}")[-1]
    for name, own in found.items():
        print(f"{name:<10}", LINE.format(**own))
    print(json.dumps(found | {"each_step": long}))


def more_tasks(folder: Path) -> Path:
    """All keep their solutions, so all are replayed at set-up."""
    generate = plugins.load(f"{ROOT}/rollouts/shop_tasks.py:generate", "tasks")
    (path := folder / "tasks.jsonl").write_text(
        "".join(f"{json.dumps(t)}\n" for t in generate("train", 10 * TASKS))
    )
    return path


if __name__ == "__main__":
    main()

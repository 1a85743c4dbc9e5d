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

STEPS, TASKS = 1, 600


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
            }
            for index in range(steps)
        ]

    long = measure(10 * STEPS)
    found = {
        "baseline": long[STEPS - 1],
        "steps": long[-1],
        "batch": measure(STEPS, "train.tasks_per_step=60")[-1],
    }
    with tempfile.TemporaryDirectory() as scratch:
        found["tasks"] = measure(STEPS, f"tasks={more_tasks(Path(scratch))}")[-1]
    for name, own in found.items():
        title = name if name == "baseline" else f"10x {name}"
        print(f"{title:<10} set-up {own['set_up']} s, steps {own['steps']} s, peak {own['peak_gib']} GiB")
    print(json.dumps(found))


def more_tasks(folder: Path) -> Path:
    """All keep their solutions, so all are replayed at set-up."""
    generate = plugins.load(f"{ROOT}/rollouts/shop_tasks.py:generate", "tasks")
    (path := folder / "tasks.jsonl").write_text(
        "".join(f"{json.dumps(t)}\n" for t in generate("train", 10 * TASKS))
    )
    return path


if __name__ == "__main__":
    main()

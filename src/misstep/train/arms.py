"""Evaluating a run: the same test tasks, greedily, with each arm's adapters."""

import json
from collections.abc import Mapping
from typing import Any

from misstep.bundle import read_manifest
from misstep.core.episode import CRITIC, PLANNER, ROLES, Episode, write_episodes
from misstep.core.errors import UserError
from misstep.core.files import write_text
from misstep.envs.tasks import first_few
from misstep.evaluate.measures import measure, paired
from misstep.evaluate.report import write_report
from misstep.evaluate.run_folder import VERSION, RunFolder
from misstep.rollouts.agent import Job
from misstep.train.workbench import CURRENT, WARM, Workbench

ARMS: dict[str, Mapping[str, str | None]] = {
    "base": dict.fromkeys(ROLES),
    "warm_start": WARM,
    "trained": CURRENT,
    "planner_only": {PLANNER: CURRENT[PLANNER], CRITIC: WARM[CRITIC]},
    "critic_only": {PLANNER: WARM[PLANNER], CRITIC: CURRENT[CRITIC]},
}


def evaluate(bench: Workbench, run: RunFolder) -> dict[str, Any]:
    """Writes eval.json, each arm's episodes and the report, and returns what eval.json holds."""
    step = read_manifest(run.bundle).step
    for role in bench.suite.roles:
        bench.model.load_adapter(CURRENT[role], run.bundle / role)
        bench.model.load_adapter(WARM[role], run.checkpoint(0) / role)
    tasks = first_few(bench.suite.splits.test, bench.config.eval.max_tasks)
    jobs = [Job(task, f"test/{task.id}") for task in tasks]
    played: dict[str, list[Episode]] = {}
    for arm in ("base", "warm_start", "trained", *bench.config.eval.extra_arms):
        if step == 0 and arm not in ("base", "warm_start"):  # The same weights give the same greedy episodes.
            played[arm] = played["warm_start"]
        else:
            limit = bench.config.eval.max_base_tasks if arm == "base" else None
            played[arm] = bench.run(jobs[:limit], ARMS[arm], title=f"test: {arm}")
        if tasks and all(episode.excluded for episode in played[arm]):
            raise UserError(
                f"Every test episode was left out ({played[arm][0].excluded}). "
                f"Fix that, then run `misstep eval {run.path}`."
            )
    baselines = {arm: "base" if arm == "warm_start" else "warm_start" for arm in played if arm != "base"}
    results = {
        "version": VERSION,
        "step": step,
        "arms": {arm: measure(episodes) for arm, episodes in played.items()},
        "comparisons": [
            {
                "arm": arm,
                "baseline": baseline,
                **paired(played[arm][: len(played[baseline])], played[baseline]),
            }
            for arm, baseline in baselines.items()
        ],
    }

    def write() -> None:
        for arm, episodes in played.items():
            write_episodes(run.episodes_file(f"eval-{arm}"), episodes)
        write_text(run.eval_file, json.dumps(results, indent=1))
        write_report(run)

    bench.ranks.on_main(write)
    return results

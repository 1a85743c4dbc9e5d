"""Evaluating a run: the same test tasks and faults, greedily, with each arm's adapters."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from misstep.bundle import check_roles, read_manifest, write_manifest
from misstep.config.schema import LOGS
from misstep.core.episode import CRITIC, PLANNER, Episode, write_episodes
from misstep.core.errors import UserError
from misstep.core.files import write_text
from misstep.evaluate import controls, conversations, hierarchy, repairs
from misstep.evaluate.fitting import fit
from misstep.evaluate.judge import second_opinion
from misstep.evaluate.measures import measure
from misstep.evaluate.rates import paired
from misstep.evaluate.report import write_report
from misstep.evaluate.run_folder import VERSION, RunFolder
from misstep.rollouts.job import Job, Run
from misstep.train import rivals
from misstep.train.checkpoints import read_state
from misstep.train.workbench import CURRENT, WARM, Workbench

ADAPTERS: dict[str, Mapping[str, str | None]] = {
    "base": dict.fromkeys(CURRENT),
    "warm_start": WARM,
    "trained": CURRENT,
    "planner_only": {PLANNER: CURRENT[PLANNER], CRITIC: WARM[CRITIC]},
    "critic_only": {PLANNER: WARM[PLANNER], CRITIC: CURRENT[CRITIC]},
}
STAGES = ("base", "warm_start", "trained")
RIVALS = (rivals.NO_CRITIC, rivals.SUPERVISED_ONLY)
SHARED_AFTER = 16
"""With `memory.share_test_lessons`, the tasks that are run at once, and so cannot learn from each other."""


def evaluate(bench: Workbench, run: RunFolder) -> dict[str, Any]:
    """Writes eval.json, each arm's episodes and the report, and returns what eval.json holds."""
    wanted = controls.that_apply(bench.config, bench.suite.loop.strategy)
    others = {name: rivals.trained_rival(bench, run, name) for name in wanted if name in RIVALS}
    arms = _Arms(bench, run)
    for arm in (*STAGES, *bench.config.eval.extra_arms):
        arms.play(arm)
    for name in wanted:
        if name not in others:
            arms.play_control(name)
    probed = arms.probe()
    if hierarchy.applies(bench.config):
        arms.play_hierarchy()
    for name, folder in others.items():  # Last, since each takes the trained adapters' place.
        arms.play_rival(name, folder)
    played = arms.played
    pairs = [
        ("warm_start", "base"),
        *((arm, "warm_start") for arm in ("trained", *bench.config.eval.extra_arms)),
        *((hierarchy.WHOLE, arm) for arm in (hierarchy.SMALL_ALONE, hierarchy.LARGE_ALONE) if arm in played),
    ]
    results: dict[str, Any] = {
        "version": VERSION,
        "step": arms.step,
        "executed": bench.config.env != LOGS,
        "arms": {arm: measure(episodes) | probed.get(arm, {}) for arm, episodes in played.items()},
        "comparisons": [
            {
                "arm": arm,
                "baseline": baseline,
                **paired(played[arm][: len(played[baseline])], played[baseline]),
            }
            for arm, baseline in [*pairs, *(("trained", name) for name in wanted)]
        ],
    } | arms.extras

    def write() -> dict[str, Any]:
        if bench.suite.judge:
            results["judge"] = second_opinion(bench.suite.judge, played["trained"])
        for arm, episodes in played.items():
            write_episodes(run.episodes_file(f"eval-{arm}"), episodes)
        write_text(run.eval_file, json.dumps(results, indent=1))
        write_report(run)
        return results

    return bench.ranks.on_main(write)


class _Arms:
    def __init__(self, bench: Workbench, run: RunFolder) -> None:
        self.bench, self.folder = bench, run
        manifest = read_manifest(run.bundle)
        self.step = manifest.step
        self.calibrations = {
            CURRENT[CRITIC]: manifest.calibration,
            WARM[CRITIC]: read_state(run.checkpoint(0)).calibration_at(0),
        }
        check_roles(run.bundle, manifest, bench.suite.local)
        bench.load(run.bundle)
        bench.load(run.checkpoint(0), WARM)
        self.jobs = bench.suite.test_jobs()
        self.played: dict[str, list[Episode]] = {}
        self.extras: dict[str, Any] = {}

    def play(self, arm: str) -> None:
        if self.step == 0 and arm not in ("base", "warm_start"):  # The same weights give the same episodes.
            self.played[arm] = self.played["warm_start"]
            return
        jobs = self.jobs[: self._limit(arm)]
        if calibration := self.calibrations.get(ADAPTERS[arm][CRITIC] or ""):
            jobs = [replace(job, calibration=calibration) for job in jobs]
        self._keep(arm, self._runner(arm, f"test: {arm}")(jobs))

    def play_hierarchy(self) -> None:
        """Fit the routing on dev tasks, keep it in the bundle, and test it beside each model alone."""
        bench, bundle = self.bench, self.folder.bundle
        calibration, played = self.calibrations[CURRENT[CRITIC]], self.played
        fitted = fit(bench.suite, lambda route: self._runner("trained", f"dev: {route}"), calibration)
        manifest = read_manifest(bundle).model_copy(update={"routing": fitted.routing})
        bench.ranks.on_main(lambda: write_manifest(bundle, manifest))
        played[hierarchy.SMALL_ALONE] = played["trained"]
        for arm, jobs in hierarchy.jobs(bench.config, played["trained"], self.jobs, fitted.routing).items():
            own = [replace(job, calibration=calibration) for job in jobs]
            self._keep(arm, self._runner("trained", f"test: {arm}")(own))
        self.extras["hierarchy"] = hierarchy.summarise(played, fitted)

    def play_control(self, name: str) -> None:
        """It starts from the trained planner's own first plans, unless a search or a split chose those."""
        bench, title = self.bench, f"test: {name}"
        bench.recall(self.folder.bundle)
        plain = not (bench.suite.loop.strategy.searches or bench.config.agent.milestones)
        jobs = [
            replace(job, script=episode.turns[:1] if plain else (), lessons=episode.lessons)
            for job, episode in zip(self.jobs, self.played["trained"], strict=True)
        ]
        if name == "untrained_critic":
            episodes = bench.run(jobs, CURRENT | {CRITIC: None}, title, untrained=CRITIC)
        elif name == "shuffled_advice":
            planner = partial(bench.run, adapters={PLANNER: CURRENT[PLANNER]}, title=title)
            episodes = controls.shuffled_advice(jobs, self.played["trained"], planner)
        else:
            episodes = bench.run([replace(job, strategy=name) for job in jobs], title=title)
        self._keep(name, episodes)

    def play_rival(self, name: str, folder: RunFolder) -> None:
        manifest = read_manifest(folder.bundle)
        for role in manifest.roles:
            self.bench.model.load_adapter(CURRENT[role], folder.bundle / role)
        self.bench.recall(folder.bundle)
        lessons = () if name == rivals.NO_CRITIC and self.bench.suite.memory is not None else None
        jobs = [
            replace(job, strategy=manifest.strategy, calibration=manifest.calibration, lessons=lessons)
            for job in self.jobs
        ]
        self._keep(name, self.bench.run(jobs, title=f"test: {name}"))

    def probe(self) -> dict[str, dict[str, Any]]:
        """By arm, the measures that need episodes of their own."""
        suite, found = self.bench.suite, {}
        broken = self.bench.ranks.on_main(
            lambda: repairs.broken_plans(suite, [job.task for job in self.jobs])
        )
        tried = {}
        for arm in STAGES:
            found[arm] = conversations.whole_tasks(
                self.played[arm], self._runner(arm, f"conversations: {arm}")
            )
            if own := broken[: self._limit(arm)]:
                tried[arm] = repairs.try_repairs(suite, own, self._runner(arm, f"broken plans: {arm}"))
                found[arm]["broken_plans"] = repairs.summarise(tried[arm])
        if tried and (gain := repairs.gain(tried["trained"], tried["warm_start"])):
            self.extras["repair_gain"] = gain
        return found

    def _limit(self, arm: str) -> int | None:
        return self.bench.config.eval.max_base_tasks if arm == "base" else None

    def _runner(self, arm: str, title: str) -> Run:
        bench, shares = self.bench, self.bench.config.memory.share_test_lessons

        def run(jobs: Sequence[Job]) -> list[Episode]:
            bench.recall(self.folder.checkpoint(0) if arm in STAGES[:2] else self.folder.bundle)
            if bench.suite.memory is None or not shares:
                return bench.run(jobs, ADAPTERS[arm], title)
            episodes: list[Episode] = []
            for start in range(0, len(jobs), SHARED_AFTER):
                episodes += bench.run(jobs[start : start + SHARED_AFTER], ADAPTERS[arm])
                bench.suite.memory.remember(episodes[start:])
            return episodes

        return run

    def _keep(self, arm: str, episodes: list[Episode]) -> None:
        if episodes and all(episode.excluded for episode in episodes):
            raise UserError(
                f"Every test episode was left out ({episodes[0].excluded}). "
                f"Fix that, then run `misstep eval {self.folder.path}`."
            )
        self.played[arm] = episodes

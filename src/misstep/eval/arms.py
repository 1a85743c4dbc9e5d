"""Evaluating a run: the same test tasks and faults, greedily, with each arm's adapters."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from misstep.agents.spec import RolloutSpec, Run
from misstep.backends.allowance import Allowance
from misstep.backends.recorded import Recorded
from misstep.bundle import check_roles, read_manifest, write_manifest
from misstep.config.schema import LOGS
from misstep.core.errors import UserError
from misstep.core.files import write_text
from misstep.data.episode_files import write_episodes
from misstep.data.run_split import read_split
from misstep.eval import baselines, controls, conversations, hierarchy, repairs
from misstep.eval.fitting import fit
from misstep.eval.report import write_report
from misstep.eval.second_opinion import second_opinion
from misstep.eval.summary import WITH_CRITIC
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired
from misstep.run_folder import VERSION, RunFolder
from misstep.train.checkpoints import read_state
from misstep.train.context import CURRENT, WARM, TrainContext
from misstep.types.episode import CRITIC, LARGE, PLANNER, Episode

ADAPTERS: dict[str, Mapping[str, str | None]] = {
    "warm_start": WARM,
    "trained": CURRENT,
    WITH_CRITIC: CURRENT,
    "planner_only": {PLANNER: CURRENT[PLANNER], CRITIC: WARM[CRITIC]},
    "critic_only": {PLANNER: WARM[PLANNER], CRITIC: CURRENT[CRITIC]},
}
STAGES = ("base", "warm_start", "trained")
BASELINES = (baselines.NO_CRITIC, baselines.SUPERVISED_ONLY)
SHARED_AFTER = 16
"""With `memory.share_test_lessons`, this many tasks run at once, and so cannot learn from each other."""


def evaluate(context: TrainContext, run: RunFolder) -> dict[str, Any]:
    """Write eval.json, each arm's episodes and the report, and return what eval.json holds."""
    manifest = read_manifest(run.bundle)
    has_pair = not (manifest.untrained or manifest.without_critic)  # Controls are set against the pair.
    wanted = controls.applicable_controls(context.config, context.runner.loop.strategy) if has_pair else []
    with_critic = [WITH_CRITIC] * manifest.without_critic
    others = {name: baselines.trained_baseline(context, run, name) for name in wanted if name in BASELINES}
    arms = _Arms(context, run)
    for arm in (*STAGES, *with_critic, *context.config.eval.extra_arms):
        arms.play(arm)
    for name in wanted:
        if name not in others:
            arms.play_control(name)
    probed = arms.probe()
    if hierarchy.applies(context.config):
        arms.play_hierarchy()
    for name, folder in others.items():  # Last, since each takes the trained adapters' place.
        arms.play_baseline(name, folder)
    played, trained_on = arms.played, read_split(run).trained_on(context.runner.splits)
    pairs = [
        ("warm_start", "base"),
        *((arm, "warm_start") for arm in ("trained", *context.config.eval.extra_arms)),
        *((arm, "trained") for arm in with_critic),
        *((hierarchy.WHOLE, arm) for arm in (hierarchy.SMALL_ALONE, hierarchy.LARGE_ALONE) if arm in played),
    ]
    results: dict[str, Any] = {
        "version": VERSION,
        "step": arms.step,
        "critic_step": manifest.critic_step,
        "untrained": manifest.untrained,
        "weights": manifest.weights if has_pair else {},
        "executed": context.config.env != LOGS,
        "graded_by_logs": not context.runner.checker
        and all(s.task.is_logged and s.task.solution is not None for s in arms.specs),
        "leaked": sum(spec.task.fingerprint in trained_on for spec in arms.specs),
        "rewarded_steps": 0 if context.config.train.credit == "none" else _rewarded_steps(run, arms.step),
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
        if budget := context.config.train.teacher_budget:
            paid = Allowance(run.teacher_file, budget)
            results["teacher"] = {"calls": paid.calls, "spent": paid.spent, "budget": budget}
        if context.runner.judge:
            results["judge"] = second_opinion(context.runner.judge, played["trained"])
        for arm, episodes in played.items():
            write_episodes(run.episodes_file(f"eval-{arm}"), episodes)
        write_text(run.eval_file, json.dumps(results, indent=1))
        write_report(run)
        return results

    return context.ranks.on_main(write)


def _rewarded_steps(run: RunFolder, last: int) -> int:
    """Count the RL steps up to `last` in which some group's rewards differed, so that GRPO had a gradient."""
    return sum(
        line["stage"] == "rl" and line["step"] <= last and line["flat_groups"] < 1 for line in run.metrics()
    )


class _Arms:
    def __init__(self, context: TrainContext, run: RunFolder) -> None:
        self.context, self.folder = context, run
        manifest = read_manifest(run.bundle)
        self.step, self._untrained = manifest.step, ("base", "trained")[: 1 + manifest.untrained]
        """The base model plays the arms in `_untrained`."""
        self._is_warm = not (manifest.step or manifest.critic_step)
        self._strategy = manifest.strategy * manifest.without_critic
        warm = read_state(run.checkpoint(0))
        self._keeping_critic = {WITH_CRITIC} | (set() if warm.without_critic else {"warm_start"})
        """These arms have a critic even if the bundle has none. A baseline must not lose one that helps."""
        self.calibrations = {CURRENT[CRITIC]: manifest.calibration, WARM[CRITIC]: warm.calibration_at(0)}
        check_roles(run.bundle, manifest, context.runner.local)
        context.load(run.checkpoint(self.step) if manifest.untrained else run.bundle)
        context.load(run.checkpoint(0), WARM)
        self.specs = context.runner.test_specs()
        self.played: dict[str, list[Episode]] = {}
        self.extras: dict[str, Any] = {}

    def play(self, arm: str) -> None:
        if twin := self._twin_of(arm):
            self.played[arm] = self.played[twin]
            return
        specs = self.specs[: self._limit(arm)]
        if calibration := self.calibrations.get(ADAPTERS.get(arm, {}).get(CRITIC) or ""):
            specs = [replace(spec, calibration=calibration) for spec in specs]
        self._keep(arm, self._player(arm, f"test: {arm}")(specs))

    def play_hierarchy(self) -> None:
        """Fit the routing on dev tasks, keep it in the bundle, and test it beside each model alone."""
        context, bundle = self.context, self.folder.bundle
        calibration, played = self.calibrations[CURRENT[CRITIC]], self.played
        fitted = fit(context.runner, lambda route: self._player("trained", f"dev: {route}"), calibration)
        manifest = read_manifest(bundle).model_copy(update={"routing": fitted.routing})
        context.ranks.on_main(lambda: write_manifest(bundle, manifest))
        played[hierarchy.SMALL_ALONE] = played["trained"]
        for arm, specs in hierarchy.specs(
            context.config, played["trained"], self.specs, fitted.routing
        ).items():
            calibrated = [replace(spec, calibration=calibration) for spec in specs]
            self._keep(arm, self._player("trained", f"test: {arm}")(calibrated))
        self.extras["hierarchy"] = hierarchy.summarise(played, fitted)
        if isinstance(large := context.runner.remote.get(LARGE[PLANNER]), Recorded):
            self.extras["hierarchy"] |= {"replayed": True, "estimated": large.is_estimated}

    def play_control(self, name: str) -> None:
        """Play a control from the trained planner's first plans, unless a search or a split chose those."""
        context, title = self.context, f"test: {name}"
        context.recall(self.folder.bundle)
        plain = not (context.runner.loop.strategy.searches or context.config.agent.milestones)
        specs = [
            replace(spec, script=episode.first_turns if plain else (), lessons=episode.lessons)
            for spec, episode in zip(self.specs, self.played["trained"], strict=True)
        ]
        if name == "untrained_critic":
            episodes = context.run(specs, CURRENT | {CRITIC: None}, title, untrained=CRITIC)
        elif name == "shuffled_advice":
            episodes = controls.shuffled_advice(
                [replace(spec, calibration=self.calibrations[CURRENT[CRITIC]]) for spec in specs],
                self.played["trained"],
                lambda advised, wrap: context.run(advised, title=title, wrap_critic=wrap),
            )
        else:
            episodes = context.run([replace(spec, strategy=name) for spec in specs], title=title)
        self._keep(name, episodes)

    def play_baseline(self, name: str, folder: RunFolder) -> None:
        manifest = read_manifest(folder.bundle)
        for role in manifest.roles:
            self.context.model.load_adapter(CURRENT[role], folder.bundle / role)
        self.context.recall(folder.bundle)
        lessons = () if name == baselines.NO_CRITIC and self.context.runner.memory is not None else None
        specs = [
            replace(
                spec,
                strategy=manifest.strategy,
                review=manifest.agent.review,
                calibration=manifest.calibration,
                lessons=lessons,
            )
            for spec in self.specs
        ]
        self._keep(name, self.context.run(specs, title=f"test: {name}"))

    def probe(self) -> dict[str, dict[str, Any]]:
        """Return, for each arm, the measures that need episodes of their own."""
        runner = self.context.runner
        measures: dict[str, dict[str, Any]] = {}
        broken = self.context.ranks.on_main(
            lambda: repairs.broken_plans(runner, [spec.task for spec in self.specs])
        )
        tried = {}
        for arm in STAGES:
            if twin := self._twin_of(arm):
                measures[arm] = dict(measures[twin])
            else:
                play = self._player(arm, f"conversations: {arm}")
                measures[arm] = conversations.whole_tasks(self.played[arm], play)
            if broken and arm not in self._untrained and not self._strategy:
                tried[arm] = repairs.try_repairs(runner, broken, self._player(arm, f"broken plans: {arm}"))
                measures[arm]["broken_plans"] = repairs.summarise(tried[arm])
        if "trained" in tried and (gain := repairs.gain(tried["trained"], tried["warm_start"])):
            self.extras["repair_gain"] = gain
        return measures

    def _limit(self, arm: str) -> int | None:
        return self.context.config.eval.max_base_tasks if self._untrained == (arm,) else None

    def _twin_of(self, arm: str) -> str | None:
        """Return the arm that was played with the same weights, and so gives the same episodes."""
        if arm in self._untrained:
            return "base" if arm != "base" else None
        return "warm_start" if self._is_warm and arm not in ("warm_start", WITH_CRITIC) else None

    def _player(self, arm: str, title: str) -> Run:
        context, shares = self.context, self.context.config.memory.share_test_lessons

        def run(specs: Sequence[RolloutSpec]) -> list[Episode]:
            if arm in self._untrained:
                return context.run_untrained(specs, title)
            context.recall(self.folder.checkpoint(0) if arm == "warm_start" else self.folder.bundle)
            if self._strategy and arm not in self._keeping_critic:
                specs = [replace(spec, strategy=self._strategy) for spec in specs]
            if context.runner.memory is None or not shares:
                return context.run(specs, ADAPTERS[arm], title)
            episodes: list[Episode] = []
            for start in range(0, len(specs), SHARED_AFTER):
                episodes += context.run(specs[start : start + SHARED_AFTER], ADAPTERS[arm])
                context.runner.memory.remember(episodes[start:])
            return episodes

        return run

    def _keep(self, arm: str, episodes: list[Episode]) -> None:
        if episodes and not any(episode.is_measured for episode in episodes):
            raise UserError(
                f"Every test episode was left out ({episodes[0].excluded}). "
                f"Fix that, then run `misstep eval {self.folder.path}`."
            )
        self.played[arm] = episodes

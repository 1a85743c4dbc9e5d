"""GRPO on both adapters: roll out, give credit, take a step, and now and then measure and save."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from datasets import Dataset
from torch.optim import Optimizer

from misstep.backends.hardware import release_memory
from misstep.core.calibration import Calibration
from misstep.core.episode import CRITIC, PLANNER, ROLES, Episode, write_episodes
from misstep.envs.tasks import first_few
from misstep.evaluate.measures import mean_rewards, measure
from misstep.evaluate.rates import share
from misstep.evaluate.reviews import reviews_in, scores_in
from misstep.evaluate.run_folder import RunFolder
from misstep.rewards.credit import Credited, is_flat
from misstep.rewards.rubric import Rubric
from misstep.rollouts.job import Job
from misstep.train import alerts
from misstep.train.checkpoints import State, restore_optimiser, save_checkpoint
from misstep.train.gradients import Gradients
from misstep.train.groups import Rollouts, roll_out
from misstep.train.horizon import Horizon
from misstep.train.lessons import Lessons, lessons_for
from misstep.train.optimiser import optimiser_for
from misstep.train.targets import Example, encode
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Reinforced, Row
from misstep.train.workbench import WARM, Workbench

DEV_MEASURES = ("success", "first_attempt", "false_success", "silent_mistakes_caught", "solved_recall", "n")


class Reinforcement:
    def __init__(self, bench: Workbench, run: RunFolder, tracker: Tracker, state: State) -> None:
        self.bench, self.run, self.tracker, self.state = bench, run, tracker, state
        self.settings = bench.config.train
        self.gradients = Gradients(bench.model, bench.ranks, self.settings.max_grad_norm)

    def train(self, horizon: Horizon) -> None:
        bench, settings, done = self.bench, self.settings, self.state.step
        if done >= horizon.steps:
            return
        optimiser, schedule = optimiser_for(bench.model, bench.rl_rates, bench.whiten, horizon, done)
        if done:
            restore_optimiser(self.run.checkpoint(done), optimiser)
        steps = Dataset.from_dict({"step": range(done + 1, horizon.at_most + 1)})
        trainer = Reinforced(bench.model, steps, (optimiser, schedule), settings.temperature, settings.beta)
        if bench.config.vllm:
            trainer.correct_for_sampler()

        with horizon.bar(bench.progress, "RL", done) as advance:

            def gradient(inputs: dict[str, Any]) -> float:
                metrics = self._step(trainer, inputs["step"], float(schedule.get_last_lr()[0]))
                self.state.rl_seconds += metrics["seconds"]
                advance(f"success {metrics['success'] or 0:.0%}, flat groups {metrics['flat_groups']:.0%}")
                return 0.0

            def after_step() -> bool:
                step = self.state.step = self.state.step + 1
                horizon.after(step)
                measured = step == horizon.steps or step % (settings.eval_steps or math.inf) == 0
                if measured or step % settings.save_steps == 0:
                    with horizon.paused():
                        self.checkpoint(optimiser, measured)
                return step == horizon.steps

            trainer.run(gradient, after_step)

    def checkpoint(self, optimiser: Optimizer | None, measured: bool) -> None:
        bench, state = self.bench, self.state
        if measured and (tasks := first_few(bench.suite.splits.dev, bench.config.eval.max_dev_tasks)):
            self._measure(bench.run([Job(t, f"dev/{t.id}", faults="dev") for t in tasks], title="dev tasks"))
        state.metric_lines = self.tracker.lines
        folder = self.run.checkpoint(state.step)
        bench.ranks.on_main(lambda: save_checkpoint(folder, bench.model, bench.suite, state, optimiser))

    def _measure(self, episodes: list[Episode]) -> None:
        state, found = self.state, measure(episodes)
        self.tracker.log("dev", state.step, {name: found[name] for name in DEV_MEASURES})
        if not found["n"]:
            return
        state.dev_success[state.step] = found["success"]
        scores = scores_in(reviews_in(episodes))
        if len({truth for _, truth in scores}) == 2:
            state.calibrations[state.step] = Calibration.fit(scores)
        self.bench.progress.say(f"Dev success at step {state.step}: {found['success']:.0%} of {found['n']}")
        for alert in alerts.after_dev(state):
            self.tracker.alert(*alert)

    def _step(self, trainer: Reinforced, step: int, learning_rate: float) -> dict[str, Any]:
        bench, start = self.bench, time.perf_counter()
        pool, curriculum = bench.suite.splits.train, self.state.curriculum
        rollouts = roll_out(step, pool, curriculum, bench.examples, bench.run, bench.ranks.on_main)
        episodes = rollouts.first + rollouts.branches
        bench.ranks.on_main(lambda: write_episodes(self.run.episodes_file(f"step-{step}"), episodes))
        lessons = self._lessons(rollouts, step)
        metrics = _describe(rollouts, bench.suite.rubric)
        metrics |= {"guided": lessons.guided, "learning_rate": learning_rate}
        metrics["rollout_seconds"] = time.perf_counter() - start
        bench.model.drop_merged()  # They are about to go stale, and the training pass needs the room.
        release_memory()
        tokens = 0
        for role in (role for role, rate in bench.rl_rates.items() if rate):
            rows = [self._row(m) for group in rollouts.groups[role] for m in group if not m.turn.model]
            tokens += sum(len(row.ids) for row in rows)
            taught = self._taught(lessons.examples[role])
            found = self.gradients.reinforced(trainer, role, rows + taught, WARM[role])
            if found:  # Otherwise the role has no gradient at all, and the optimiser leaves it alone.
                found["grad_norm"] = self.gradients.finish(role)
            if rows:
                found["entropy"] = -fmean(logprob for row in rows for logprob in row.logprobs)
                seldom_sampled = role == CRITIC and self.settings.critic_steps > 1
                if seldom_sampled or step % self.settings.kl_steps == 0 or step == self.settings.max_steps:
                    found["kl"] = self._kl(role, rows[: 2 * self.settings.num_generations])
            metrics |= {f"{role}/{name}": value for name, value in (found | {"lessons": len(taught)}).items()}
        if bench.suite.memory is not None:
            bench.suite.memory.remember(rollouts.branches)
        metrics["seconds"] = time.perf_counter() - start
        metrics["tokens_per_second"] = tokens / metrics["seconds"]
        self._watch(step, rollouts, metrics)
        return metrics

    def _lessons(self, rollouts: Rollouts, step: int) -> Lessons:
        bench = self.bench
        if not self.settings.lesson_weight:
            return Lessons()

        def run_warm(jobs: Sequence[Job]) -> list[Episode]:
            # Tools may answer each rank differently, so all follow the main one.
            return bench.run(bench.ranks.on_main(lambda: jobs), WARM)

        found = lessons_for(rollouts.by_task, bench.examples, run_warm, f"{bench.config.seed}/{step}")
        return bench.ranks.on_main(lambda: found)

    def _taught(self, examples: list[Example]) -> list[Row]:
        model, weight = self.bench.model, self.settings.lesson_weight
        rows = [encode(e, model.chat, self.bench.config.warm_start.deciding_weight) for e in examples]
        fitting = [row for row in rows if len(row.tokens) <= model.context]
        return [replace(row, weights=[weight * own for own in row.weights]) for row in fitting]

    def _row(self, member: Credited) -> Row:
        turn = member.turn
        return Row(self.bench.model.chat.encode(turn.prompt), turn.ids, member.advantages, turn.logprobs)

    def _kl(self, role: str, rows: list[Row]) -> float:
        """From the warm start, by the estimator that TRL's penalty uses."""
        reference = self.gradients.logprobs(WARM[role], rows, self.settings.temperature)
        gaps = [
            r - p
            for row, own in zip(rows, reference, strict=True)
            for r, p in zip(own, row.logprobs, strict=True)
        ]
        return fmean(math.expm1(gap) - gap for gap in gaps)

    def _watch(self, step: int, rollouts: Rollouts, metrics: dict[str, Any]) -> None:
        if metrics["reward"] is not None:
            self.state.rewards[step] = metrics["reward"]
        for alert in alerts.after_step(self.state, rollouts, metrics, self.bench.config.agent.max_plan_steps):
            self.tracker.alert(*alert)
        metrics["flat_steps"] = self.state.streaks["flat"]
        self.tracker.log("rl", step, metrics, rollouts.branches or rollouts.first)
        exclusions = [episode.excluded for episode in rollouts.first + rollouts.branches]
        if reasons := [reason for reason in exclusions if reason]:
            self.bench.progress.say(f"Step {step} left out {len(reasons)} episodes: {reasons[0]}")
        alerts.stop_if_broken(self.state, exclusions)


def _describe(rollouts: Rollouts, rubric: Rubric) -> dict[str, Any]:
    first = [episode for episode in rollouts.first if not episode.excluded]
    repairs = [e.attempts[1] for e in rollouts.branches if len(e.attempts) > 1 and not e.attempts[0].success]
    flat = {role: [is_flat(group) for group in groups] for role, groups in rollouts.groups.items()}
    # Branches replay a first attempt, which must not count again.
    rewards = {
        name: value for name, value in mean_rewards(rollouts.branches).items() if name.startswith(CRITIC)
    }
    totals = [rubric.total(episode.attempts[0].rewards[PLANNER]) for episode in first if episode.attempts]
    return {
        "rollouts": len(rollouts.first) + len(rollouts.branches),
        "reward": fmean(totals) if totals else None,
        "success": share(episode.success for episode in first),
        "repair_success": share(attempt.success for attempt in repairs),
        "flat_groups": fmean([*flat[PLANNER], *flat[CRITIC]] or [1]),
        **{f"{role}/flat_groups": share(flat[role]) for role in ROLES},
        **{f"reward/{name}": value for name, value in (mean_rewards(first) | rewards).items()},
        "excluded": sum(bool(episode.excluded) for episode in rollouts.first + rollouts.branches),
    }

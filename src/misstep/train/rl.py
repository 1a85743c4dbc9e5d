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
from misstep.core.episode import CRITIC, PLANNER, ROLES, Episode, write_episodes
from misstep.core.errors import UserError
from misstep.envs.tasks import first_few
from misstep.evaluate.measures import mean_rewards, measure, share
from misstep.evaluate.run_folder import RunFolder
from misstep.rewards.credit import Credited, is_flat
from misstep.rollouts.agent import Job
from misstep.train.checkpoints import State, restore_optimiser, save_checkpoint
from misstep.train.gradients import Gradients
from misstep.train.groups import Rollouts, roll_out, tasks_for
from misstep.train.lessons import Lessons, lessons_for
from misstep.train.optimiser import optimiser_for
from misstep.train.targets import Example, encode
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Reinforced, Row
from misstep.train.workbench import WARM, Workbench

FLAT_STEPS_ALERT = 3
BROKEN_STEPS_LIMIT = 3
GAP_ALERT = 0.1
DEV_MEASURES = ("success", "first_attempt", "false_success", "silent_mistakes_caught", "solved_recall", "n")


class Reinforcement:
    def __init__(self, bench: Workbench, run: RunFolder, tracker: Tracker, state: State) -> None:
        self.bench, self.run, self.tracker, self.state = bench, run, tracker, state
        self.settings = bench.config.train
        self.gradients = Gradients(bench.model, bench.ranks, self.settings.max_grad_norm)

    def train(self) -> None:
        bench, settings, done = self.bench, self.settings, self.state.step
        if done >= settings.max_steps:
            return
        rates = {PLANNER: settings.learning_rate, CRITIC: settings.critic_learning_rate}
        rates = {role: rates[role] for role in bench.suite.roles}
        optimiser, schedule = optimiser_for(bench.model, rates, bench.whiten, settings.max_steps, done)
        if done:
            restore_optimiser(self.run.checkpoint(done), optimiser)
        steps = Dataset.from_dict({"step": range(done + 1, settings.max_steps + 1)})
        trainer = Reinforced(bench.model, steps, (optimiser, schedule), settings.temperature, settings.beta)

        with bench.progress.bar("RL", len(steps)) as advance:

            def gradient(inputs: dict[str, Any]) -> float:
                metrics = self._step(trainer, inputs["step"], float(schedule.get_last_lr()[0]))
                advance(f"success {metrics['success'] or 0:.0%}, flat groups {metrics['flat_groups']:.0%}")
                return 0.0

            def after_step() -> None:
                self.state.step += 1
                step = self.state.step
                measured = step == settings.max_steps or step % (settings.eval_steps or math.inf) == 0
                if measured or step % settings.save_steps == 0:
                    self.checkpoint(optimiser, measured)

            trainer.run(gradient, after_step)

    def checkpoint(self, optimiser: Optimizer | None, measured: bool) -> None:
        bench, state = self.bench, self.state
        if measured and (tasks := first_few(bench.suite.splits.dev, bench.config.eval.max_dev_tasks)):
            found = measure(bench.run([Job(task, f"dev/{task.id}") for task in tasks], title="dev tasks"))
            self.tracker.log("dev", state.step, {name: found[name] for name in DEV_MEASURES})
            if found["n"]:
                state.dev_success[state.step] = found["success"]
                bench.progress.say(
                    f"Dev success at step {state.step}: {found['success']:.0%} of {found['n']}"
                )
        state.metric_lines = self.tracker.lines
        folder = self.run.checkpoint(state.step)
        bench.ranks.on_main(lambda: save_checkpoint(folder, bench.model, bench.suite.roles, state, optimiser))

    def _step(self, trainer: Reinforced, step: int, learning_rate: float) -> dict[str, Any]:
        bench, start = self.bench, time.perf_counter()
        pool = bench.suite.splits.train
        tasks = [pool[index] for index in tasks_for(step, len(pool), bench.config)]
        rollouts = roll_out(step, tasks, bench.config, bench.suite.rubric, bench.run)
        episodes = rollouts.first + rollouts.branches
        bench.ranks.on_main(lambda: write_episodes(self.run.episodes_file(f"step-{step}"), episodes))
        lessons = self._lessons(rollouts, step)
        metrics = _describe(rollouts)
        metrics |= {"guided": lessons.guided, "learning_rate": learning_rate}
        metrics["rollout_seconds"] = time.perf_counter() - start
        bench.model.drop_merged()  # They are about to go stale, and the training pass needs the room.
        release_memory()
        tokens = 0
        for role in bench.suite.roles:
            rows = [self._row(member) for group in rollouts.groups[role] for member in group]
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
        metrics["seconds"] = time.perf_counter() - start
        metrics["tokens_per_second"] = tokens / metrics["seconds"]
        self.state.flat_steps = self.state.flat_steps + 1 if metrics["flat_groups"] == 1 else 0
        metrics["flat_steps"] = self.state.flat_steps
        self.tracker.log("rl", step, metrics, rollouts.branches or rollouts.first)
        self._watch(step, metrics, [episode.excluded for episode in episodes])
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

    def _watch(self, step: int, metrics: dict[str, Any], exclusions: list[str]) -> None:
        if self.state.flat_steps and self.state.flat_steps % FLAT_STEPS_ALERT == 0:
            self.tracker.alert(
                "Nothing to learn from",
                f"Every group was flat for {self.state.flat_steps} steps in a row. If success is low, add "
                "solutions or raise train.temperature; if it is high, the tasks are too easy.",
            )
        for role in ROLES:
            if (gap := metrics.get(f"{role}/logprob_gap", 0)) > GAP_ALERT:
                self.tracker.alert(
                    "Sampler and trainer disagree",
                    f"The {role}'s log-probabilities differ by {gap:.2f} a token. Try runtime.dtype=float32.",
                )
        reasons = [reason for reason in exclusions if reason]
        self.state.broken_steps = self.state.broken_steps + 1 if 2 * len(reasons) > len(exclusions) else 0
        if reasons:
            self.bench.progress.say(f"Step {step} left out {len(reasons)} episodes: {reasons[0]}")
        if self.state.broken_steps >= BROKEN_STEPS_LIMIT:
            raise UserError(
                f"Most episodes were left out for {BROKEN_STEPS_LIMIT} steps in a row ({reasons[0]}). "
                "Fix that, then run the same command with --resume."
            )


def _describe(rollouts: Rollouts) -> dict[str, Any]:
    first = [episode for episode in rollouts.first if not episode.excluded]
    repairs = [e.attempts[1] for e in rollouts.branches if len(e.attempts) > 1 and not e.attempts[0].success]
    flat = {role: [is_flat(group) for group in groups] for role, groups in rollouts.groups.items()}
    # Branches replay a first attempt, which must not count again.
    rewards = {
        name: value for name, value in mean_rewards(rollouts.branches).items() if name.startswith(CRITIC)
    }
    return {
        "success": share(episode.success for episode in first),
        "repair_success": share(attempt.success for attempt in repairs),
        "flat_groups": fmean([*flat[PLANNER], *flat[CRITIC]] or [1]),
        **{f"{role}/flat_groups": share(flat[role]) for role in ROLES},
        **{f"reward/{name}": value for name, value in (mean_rewards(first) | rewards).items()},
        "excluded": sum(bool(episode.excluded) for episode in rollouts.first + rollouts.branches),
    }

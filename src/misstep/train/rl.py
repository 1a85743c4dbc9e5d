"""GRPO on both adapters: roll out, compute advantages, take a step, and now and then measure and save."""

import math
import time
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from datasets import Dataset
from torch.optim import Optimizer

from misstep.algorithms.advantages import TurnAdvantages, is_flat
from misstep.algorithms.expert_iteration import expert_samples
from misstep.algorithms.groups import Rollouts, roll_out
from misstep.algorithms.solution_search import SolutionSearch
from misstep.algorithms.targets import Example, encode
from misstep.algorithms.teacher import Teacher
from misstep.backends.hardware import release_memory
from misstep.data.episode_files import write_episodes
from misstep.rewards.rubric import Rubric
from misstep.rollouts.metrics import mean_rewards
from misstep.rollouts.rates import share
from misstep.run_folder import RunFolder
from misstep.train import alerts
from misstep.train.checkpoints import State, restore_optimiser, save_checkpoint
from misstep.train.context import WARM, TrainContext
from misstep.train.dev_tasks import measure_checkpoint
from misstep.train.gradients import Gradients
from misstep.train.optimiser import optimiser_for
from misstep.train.schedule import Schedule
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Reinforced
from misstep.types.episode import CRITIC, LARGE, PLANNER, ROLES
from misstep.types.sample import Sample


class Reinforcement:
    def __init__(self, context: TrainContext, run: RunFolder, tracker: Tracker, state: State) -> None:
        self.context, self.run, self.tracker, self.state = context, run, tracker, state
        self.settings = context.config.train
        self._is_broke = False
        self.gradients = Gradients(context.model, context.ranks, self.settings.max_grad_norm)

    def train(self, schedule: Schedule) -> None:
        context, settings, done = self.context, self.settings, self.state.step
        if done >= schedule.steps or self.state.has_stalled(settings.patience):
            return
        optimiser, scheduler = optimiser_for(
            context.model, context.rl_rates, context.whiten, schedule, done, settings.optimiser
        )
        if done:
            restore_optimiser(self.run.checkpoint(done), optimiser)
        steps = Dataset.from_dict({"step": range(done + 1, schedule.at_most + 1)})
        trainer = Reinforced(
            context.model, steps, (optimiser, scheduler), settings.temperature, settings.beta
        )
        if context.config.vllm:
            trainer.correct_for_sampler()

        with schedule.bar(context.progress, "RL", done) as advance:

            def gradient(inputs: dict[str, Any]) -> float:
                metrics = self._step(trainer, inputs["step"], float(scheduler.get_last_lr()[0]))
                self.state.rl_seconds += metrics["seconds"]
                advance(f"success {metrics['success'] or 0:.0%}, flat groups {metrics['flat_groups']:.0%}")
                return 0.0

            def after_step() -> bool:
                step = self.state.step = self.state.step + 1
                schedule.after(step)
                measured = step == schedule.steps or step % (settings.eval_steps or math.inf) == 0
                if measured or step % settings.save_steps == 0:
                    with schedule.paused():
                        self.checkpoint(optimiser, measured)
                if step < schedule.steps and self.state.has_stalled(settings.patience):
                    context.progress.say(f"Dev success has stopped rising, so RL ends at step {step}.")
                    return True
                return step == schedule.steps

            trainer.run(gradient, after_step)

    def checkpoint(self, optimiser: Optimizer | None, measured: bool) -> None:
        context, state = self.context, self.state
        if measured and (episodes := measure_checkpoint(context, self.tracker, state)):
            context.ranks.on_main(
                lambda: write_episodes(self.run.episodes_file(f"dev-{state.step}"), episodes)
            )
        state.metric_lines = self.tracker.lines
        folder = self.run.checkpoint(state.step)
        context.ranks.on_main(
            lambda: save_checkpoint(folder, context.model, context.runner, state, optimiser)
        )

    def _step(self, trainer: Reinforced, step: int, learning_rate: float) -> dict[str, Any]:
        context, start = self.context, time.perf_counter()
        pool, curriculum = context.runner.splits.train, self.state.curriculum
        run_warm = partial(context.run_agreed, adapters=WARM) if self.settings.lesson_weight else None
        search = SolutionSearch(context.examples, run_warm, self.state.found, context.teacher)
        with context.keeping_keys():
            rollouts = roll_out(step, pool, curriculum, search, context.run, context.ranks.on_main)
        expert = context.ranks.on_main(lambda: self._expert_samples(rollouts, step))
        episodes = rollouts.first + rollouts.branches
        context.ranks.on_main(lambda: write_episodes(self.run.episodes_file(f"step-{step}"), episodes))
        metrics = _describe(rollouts, context.runner.rubric)
        metrics |= {"guided": share(rollouts.solutions), "learning_rate": learning_rate}
        metrics |= {"search_rollouts": search.rollouts} | self._of_teacher(context.teacher)
        metrics["rollout_seconds"] = time.perf_counter() - start
        context.model.drop_merged()  # They are about to go stale, and the training pass needs the room.
        release_memory()
        tokens = 0
        for role in (role for role, rate in context.rl_rates.items() if rate):
            groups = rollouts.groups[role] if self.settings.credit != "none" else []
            rows = [self._row(member) for group in groups for member in group if member.turn.ids]
            tokens += sum(len(row.ids) for row in rows)
            taught = self._taught(expert[role])
            stats = self.gradients.reinforced(trainer, role, rows + taught, WARM[role])
            if stats:  # Otherwise the role has no gradient at all, and the optimiser leaves it alone.
                stats["grad_norm"] = self.gradients.finish(role)
            if rows:
                stats["entropy"] = -fmean(logprob for row in rows for logprob in row.logprobs)
                seldom_sampled = role == CRITIC and self.settings.critic_steps > 1
                if seldom_sampled or step % self.settings.kl_steps == 0 or step == self.settings.max_steps:
                    stats["kl"] = self._kl(role, rows[: 2 * self.settings.num_generations])
            metrics |= {f"{role}/{name}": value for name, value in (stats | {"lessons": len(taught)}).items()}
        if context.runner.memory is not None:
            attempts = ((e, attempt) for e in rollouts.first if not e.excluded for attempt in e.attempts)
            context.runner.memory.add((e, attempt.truth) for e, attempt in attempts if attempt.truth)
        metrics["seconds"] = time.perf_counter() - start
        metrics["tokens_per_second"] = tokens / metrics["seconds"]
        self._watch(step, rollouts, metrics)
        return metrics

    def _expert_samples(self, rollouts: Rollouts, step: int) -> dict[str, list[Example]]:
        if not self.settings.lesson_weight:
            return {role: [] for role in ROLES}
        key = f"{self.context.config.seed}/{step}"
        samples = expert_samples(rollouts.by_task, rollouts.solutions, self.context.examples, key)
        if teacher := self.context.teacher:
            samples[CRITIC] += teacher.reflections
        return samples

    def _of_teacher(self, teacher: Teacher | None) -> dict[str, float]:
        """Return what the teacher has done since the last step, and say so if it could not help."""
        if not teacher:
            return {}
        allowance, say = teacher.policies[LARGE[PLANNER]].allowance, self.context.progress.say
        if teacher.problem:
            say(f"The teacher left some tasks unanswered: {teacher.problem}")
        if allowance.has_refused and not self._is_broke:
            say(f"The teacher has spent {allowance.spent:.3g} of {allowance.budget:g}, and is asked no more.")
        self._is_broke = allowance.has_refused
        tally = teacher.take_tally() | {"calls": allowance.calls, "spent": allowance.spent}
        return {f"teacher/{name}": value for name, value in tally.items()}

    def _taught(self, examples: list[Example]) -> list[Sample]:
        model, weight = self.context.model, self.settings.lesson_weight
        rows = [encode(e, model.chat, self.context.config.warm_start.deciding_weight) for e in examples]
        fitting = [row for row in rows if len(row.tokens) <= model.context]
        return [replace(row, weights=[weight * value for value in row.weights]) for row in fitting]

    def _row(self, member: TurnAdvantages) -> Sample:
        turn = member.turn
        return Sample(self.context.model.chat.encode(turn.prompt), turn.ids, member.advantages, turn.logprobs)

    def _kl(self, role: str, rows: list[Sample]) -> float:
        """Return a role's KL divergence from the warm start, by the estimator that TRL's penalty uses."""
        reference = self.gradients.logprobs(WARM[role], rows, self.settings.temperature)
        gaps = [
            r - p
            for row, logprobs in zip(rows, reference, strict=True)
            for r, p in zip(logprobs, row.logprobs, strict=True)
        ]
        return fmean(math.expm1(gap) - gap for gap in gaps)

    def _watch(self, step: int, rollouts: Rollouts, metrics: dict[str, Any]) -> None:
        if metrics["reward"] is not None:
            self.state.rewards[step] = metrics["reward"]
        for alert in alerts.after_step(
            self.state, rollouts, metrics, self.context.config.agent.max_plan_steps
        ):
            self.tracker.alert(*alert)
        metrics["flat_steps"] = self.state.streaks["flat"]
        self.tracker.log("rl", step, metrics, rollouts.branches or rollouts.first)
        exclusions = [episode.excluded for episode in rollouts.first + rollouts.branches]
        if reasons := [reason for reason in exclusions if reason]:
            self.context.progress.say(f"Step {step} left out {len(reasons)} episodes: {reasons[0]}")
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
        "rollouts": len(rollouts.first) + len(rollouts.continued) + len(rollouts.branches),
        "reward": fmean(totals) if totals else None,
        "success": share(episode.success for episode in first),
        "repair_success": share(attempt.success for attempt in repairs),
        "flat_groups": fmean([*flat[PLANNER], *flat[CRITIC]] or [1]),
        **{f"{role}/flat_groups": share(flat[role]) for role in ROLES},
        **{f"reward/{name}": value for name, value in (mean_rewards(first) | rewards).items()},
        "excluded": sum(bool(episode.excluded) for episode in rollouts.first + rollouts.branches),
    }

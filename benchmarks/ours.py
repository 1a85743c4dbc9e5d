"""misstep's side: the RL stage of a real run, with its tools, grading, episode files and metrics."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from turns import Gate
from workloads import Workload, tasks_at

from misstep import read_episodes
from misstep.algorithms.curriculum import Curriculum
from misstep.backends.architecture import head_shape
from misstep.backends.model import Model
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State
from misstep.train.context import WARM, TrainContext
from misstep.train.gradients import Gradients
from misstep.train.optimiser import optimiser_for
from misstep.train.rl import Reinforcement
from misstep.train.schedule import Schedule
from misstep.train.tracking import Tracker
from misstep.train.trl_trainers import Reinforced
from misstep.types.episode import PLANNER
from misstep.types.sample import Sample

NEGLIGIBLE = 1e-7
"""An advantage that changes next to nothing, but keeps its token in the training pass."""


def run(gate: Gate, workload: Workload, every_token: bool = False) -> None:
    start = time.perf_counter()
    context = TrainContext(workload.runner())
    for role in context.runner.local:
        for adapter in (role, WARM[role]) if context.config.train.lesson_weight else (role,):
            context.model.load_adapter(adapter, workload.adapter)
    flops = count_flops(context.model)
    _write_to_the_end(context)

    class SameTasks(Curriculum):
        def take(self, pool: Any, count: int, seed: int) -> Any:
            return tasks_at(context.runner, state.step)[:count]

    class InTurn(Schedule):
        def bar(self, progress: Any, title: str, done: int) -> Any:
            flops.clear()
            gate.ready(seconds=time.perf_counter() - start)
            return progress.bar("", 0)

        def after(self, done: int) -> None:
            line, spent = folder.metrics()[-1], sum(flops)
            flops.clear()
            turns = [
                turn
                for episode in read_episodes(folder.episodes_file(f"step-{done}"))
                for turn in episode.turns
            ]
            found = {"sample": line["rollout_seconds"], "reward": line["reward"], "flat": line["flat_groups"]}
            gate.done(**found, flops=spent, replies=len(turns), tokens=sum(len(turn.ids) for turn in turns))

    class EveryToken(Reinforcement):
        def _row(self, member: Any) -> Sample:
            row = super()._row(member)
            return replace(row, weights=[weight or NEGLIGIBLE for weight in row.weights])

    with tempfile.TemporaryDirectory() as scratch:
        folder, state = RunFolder(Path(scratch)), State(curriculum=SameTasks())
        tracker = Tracker(folder, "bench", context.config, context.ranks, context.progress, keep=0)
        stage = (EveryToken if every_token else Reinforcement)(context, folder, tracker, state)
        stage.train(InTurn(context.config.train.max_steps))


def gradient_error(workload: Workload, saved: Path) -> float:
    """How far our gradient on stock TRL's first batch is from its own, as a share of that one's length."""
    theirs, context = torch.load(saved), TrainContext(workload.runner())
    model = context.model
    model.load_adapter(PLANNER, workload.adapter)
    optimisers = optimiser_for(model, {PLANNER: 1e-6}, {}, Schedule(1))
    trainer = Reinforced(
        model, Dataset.from_dict({"step": [1]}), optimisers, context.config.train.temperature, 0
    )
    total = sum(len(ids) for _, ids, _ in theirs["rows"])
    rows = [
        Sample(prompt, ids, [total * share for share in shares]) for prompt, ids, shares in theirs["rows"]
    ]
    Gradients(model, context.ranks, 1.0).reinforced(trainer, PLANNER, rows, PLANNER)
    ours = torch.cat([weight.grad.flatten().cpu() for weight in model.parameters(PLANNER)])
    return ((ours - theirs["gradient"]).norm() / theirs["gradient"].norm()).item()


def _write_to_the_end(context: TrainContext) -> None:
    """A run stops a plan once the rest would go unread. Stock TRL cannot, so here neither does."""
    sample = context.engine.sample

    def whole(adapter: str | None, drafts: Any) -> None:
        for draft in drafts:
            draft.enough = None
        sample(adapter, drafts)

    context.engine.sample = whole


def count_flops(model: Model) -> list[int]:
    """Of the frozen weights and attention, forward and back. Adapters and recomputation are not counted."""
    flops: list[int] = []
    decoder, config = model.base.get_decoder(), model.base.config
    body = sum(
        m.weight.numel()
        for name, m in decoder.named_modules()
        if isinstance(m, torch.nn.Linear) and "lora_" not in name
    )
    key_width = config.num_hidden_layers * config.num_attention_heads * head_shape(model.base)[1]

    def note(weights: int, rows: int) -> None:
        flops.append(2 * weights * rows * (1 + torch.is_grad_enabled()))

    def note_pass(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        note(body, inputs["input_ids"].numel())
        if (positions := inputs.get("position_ids")) is not None:
            flops.append(4 * key_width * int((positions + 1).sum()) * (1 + 2 * torch.is_grad_enabled()))

    decoder.register_forward_pre_hook(note_pass, with_kwargs=True)
    model.head.register_forward_pre_hook(lambda head, x: note(head.weight.numel(), len(x[0])))
    return flops

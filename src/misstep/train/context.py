"""A runner with a model to run it: what the warm start, RL and evaluation all work with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from misstep.agents.spec import RolloutSpec
from misstep.algorithms.examples import Examples
from misstep.algorithms.sft_dataset import SftDataset
from misstep.algorithms.stored import from_episodes
from misstep.algorithms.targets import encode
from misstep.algorithms.teacher import Teacher
from misstep.backends.allowance import Allowance, Paid
from misstep.backends.completions import Engine
from misstep.backends.endpoints import RemotePolicy
from misstep.backends.formats import can_constrain, untrained_config
from misstep.backends.hardware import choose_hardware, release_memory
from misstep.backends.local import LocalPolicy, local_policies
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.bundle import MANIFEST, MEMORY, check_review, read_manifest
from misstep.config.schema import Config
from misstep.core.extras import require
from misstep.render.briefs import Briefed
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.optimiser import GRPO_RATE, OUTCOME_RATE, RL_RATES, learning_rate
from misstep.train.progress import Progress
from misstep.train.ranks import Ranks
from misstep.train.whitening import Whitener, whiteners
from misstep.types.episode import CRITIC, LARGE, PLANNER, ROLES, Episode
from misstep.types.protocols import Policy
from misstep.types.sample import Sample
from misstep.types.settings import Format, ReviewTime

CURRENT = {role: role for role in ROLES}
"""This maps each role to the adapter that is being trained."""
WARM = {role: f"warm_{role}" for role in ROLES}
"""These adapters are frozen as the warm start left them, for the KL reference and the `warm_start` arm."""


class TrainContext:
    def __init__(self, runner: RolloutRunner, engine: Engine | None = None) -> None:
        """Load the model or, given an engine, share that and its model with another context."""
        self.runner, self.config = runner, runner.config
        self.ranks = Ranks(use_cpu=choose_hardware(self.config.runtime).device.type == "cpu")
        self.progress = Progress()
        self.engine = engine or _engine(self.config)
        self.model = self.engine.model
        self.teacher: Teacher | None = None
        self._keeps_keys = False
        self._review: ReviewTime | None = None
        """This is what the loaded bundle made of `agent.review: auto`."""

    def hire_teacher(self, run: RunFolder) -> None:
        """Let training ask the large model, if it has a budget. The run keeps the calls, and so the sum."""
        config = self.config
        if config.train.teacher_budget:
            allowance = Allowance(run.teacher_file, config.train.teacher_budget)
            roles = (role for role in config.roles if role in LARGE.values())
            policies: dict[str, Paid] = {role: Paid(RemotePolicy(role, config), allowance) for role in roles}
            self.teacher = Teacher(self.examples, policies, self.run_agreed, self.ranks.on_main)

    def serve(self, adapters: Iterable[str | None]) -> None:
        """Bring a server's copies of these adapters up to date."""
        engine: Any = self.engine
        if self.config.vllm:
            engine.served = self.ranks.on_main(lambda: engine.publish(adapters))

    def load(self, folder: Path, names: Mapping[str, str] = CURRENT) -> None:
        """Load the adapters of a checkpoint or a bundle, under these names."""
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            self.model.check_same(manifest.base_weights, folder)
            if self.config.agent.review == ReviewTime.AUTO:
                self._review = manifest.agent.review
            else:
                check_review(folder, manifest, self.config, self.runner.local)
        for role in self.runner.local:
            self.model.load_adapter(names[role], folder / role)

    def recall(self, folder: Path) -> None:
        """Load the lessons of a checkpoint or a bundle, for a strategy that remembers."""
        if self.runner.memory is not None and (folder / MEMORY).exists():
            self.runner.memory.load(folder / MEMORY)

    @property
    def rl_rates(self) -> dict[str, float]:
        train = self.config.train
        given = {PLANNER: train.learning_rate, CRITIC: train.critic_learning_rate}
        # A critic with no checklist has most of its task still to learn.
        usual = RL_RATES if self.config.agent.checklist_first else dict.fromkeys(ROLES, RL_RATES[PLANNER])
        if not train.lesson_weight:
            usual = dict.fromkeys(ROLES, OUTCOME_RATE if train.credit == "outcome" else GRPO_RATE)
        return {
            role: learning_rate(given[role], usual[role], self.model, train.max_steps)
            for role in self.runner.local
        }

    @cached_property
    def examples(self) -> Examples:
        return Examples(self.runner)

    @cached_property
    def logged_mistakes(self) -> list[Episode]:
        """Return the failed attempts in stored episodes, and give `examples` those episodes' solutions."""
        with self.progress.stage("replaying stored episodes"):
            adopted, mistakes = self.ranks.on_main(lambda: from_episodes(self.examples))
        self.examples.adopt(adopted)
        if self.config.warm_start.episodes or self.config.logs or mistakes:
            self.progress.say(
                f"Stored episodes gave solutions or look-ups to {len(adopted)} training tasks, and "
                f"{len(mistakes)} mistakes to learn from. "
                f"{len(self.examples.solved)} solutions are taught."
            )
        return mistakes

    @cached_property
    def untrained(self) -> "TrainContext":
        """Return a context with the same tasks and model, set up for `run_untrained`."""
        return TrainContext(self.runner.with_agent(untrained_config(self.config)), self.engine)

    def run_untrained(self, specs: Sequence[RolloutSpec], title: str) -> list[Episode]:
        """Play the base model alone, in its best format."""
        base = self.untrained
        needs_brief = PLANNER in base.runner.local and base.config.format is not Format.NATIVE
        return base.run(specs, {PLANNER: None}, title, untrained=PLANNER * needs_brief)

    @cached_property
    def _typical(self) -> dict[str, list[Sample]]:
        """Return typical samples for each role, without lessons, which change as the run goes."""
        memory, self.runner.memory = self.runner.memory, None
        try:
            units = SftDataset(self.examples).typical()
        finally:
            self.runner.memory = memory
        return {
            role: [encode(e, self.model.chat, 1.0) for e in chain(*units[role])] for role in self.runner.local
        }

    @cached_property
    def whiten(self) -> dict[Tensor, Whitener]:
        """Return a whitener for each of both roles' input matrices.

        They depend only on the config, so a resumed run finds the same.
        """
        model, by_weight, _ = self.model, {}, self.logged_mistakes
        for role, rows in self._typical.items() if self.config.train.optimiser == "whitened_muon" else ():
            texts = [row.tokens[: model.context] for row in rows]
            fitted = self.ranks.on_main(partial(whiteners, model, role, texts))
            for layer, whitener in zip(model.layers(role), fitted, strict=False):
                by_weight[layer.lora_A[role].weight] = whitener.to(model.hardware.device)
        return by_weight

    def run(
        self,
        specs: Sequence[RolloutSpec],
        adapters: Mapping[str, str | None] = CURRENT,
        title: str = "",
        untrained: str = "",
        wrap_critic: Callable[[Policy], Policy] | None = None,
    ) -> list[Episode]:
        """Play the specs, and return all the episodes on every rank. A title adds a progress bar.

        The `untrained` role is shown its format, and held to it.
        """
        mine = [replace(spec, review=spec.review or self._review) for spec in self.ranks.mine(specs)]
        remote = {
            role: policy
            for role, policy in self.runner.remote.items()
            if role in adapters or role not in ROLES
        }
        adapters = {role: name for role, name in adapters.items() if role in (*self.runner.local, untrained)}
        self.serve(adapters.values())
        if isinstance(self.engine, Sampler):
            self.engine.typical = {
                adapter: [(row.prompt, row.ids) for row in self._typical[role]]
                for role, adapter in adapters.items()
                if adapter
            }
        policies = {**local_policies(self.engine, adapters), **remote}
        if untrained:
            policies[untrained] = Briefed(
                LocalPolicy(self.engine, adapters[untrained], can_constrain()), untrained
            )
        if wrap_critic:
            policies[CRITIC] = wrap_critic(policies[CRITIC])
        release_memory()
        with self.keeping_keys(), self.progress.bar(title, len(mine)) as advance:
            episodes = self.runner.run(mine, policies, advance)
        return self.ranks.gather(episodes)

    def run_agreed(self, specs: Sequence[RolloutSpec], **options: Any) -> list[Episode]:
        """Play the main rank's specs. Those that rest on tools' answers may differ between ranks."""
        agreed = self.ranks.on_main(lambda: specs)
        return self.run(agreed, **options) if agreed else []

    @contextmanager
    def keeping_keys(self) -> Iterator[None]:
        """Let the runs in the block share the sampler's cache. No adapter may change within it."""
        is_outermost, self._keeps_keys = not self._keeps_keys, True
        try:
            yield
        finally:
            if is_outermost:
                self._keeps_keys = False
                self.engine.reset()


def _engine(config: Config) -> Engine:
    if not config.vllm:
        return Sampler(Model(config.model, config.revision, config.runtime))
    require("endpoints")
    from misstep.backends.vllm import VllmEngine
    from misstep.backends.vllm_client import Client

    client = Client(config.vllm)  # First, since it fails sooner.
    return VllmEngine(client, Model(config.model, config.revision, config.runtime))

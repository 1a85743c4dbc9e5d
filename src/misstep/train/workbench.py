"""A suite with a model to run it: what the warm start, RL and evaluation all work with."""

from collections.abc import Mapping, Sequence

from misstep.backends.hardware import choose_hardware
from misstep.backends.local import local_policies
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.core.episode import ROLES, Episode
from misstep.evaluate.suite import Suite
from misstep.rollouts.agent import Job
from misstep.train.progress import Progress
from misstep.train.ranks import Ranks

CURRENT = {role: role for role in ROLES}
"""The adapters that are being trained, by role."""
WARM = {role: f"warm_{role}" for role in ROLES}
"""Frozen copies as the warm start left them: the reference for KL, and the `warm_start` arm."""


class Workbench:
    def __init__(self, suite: Suite) -> None:
        self.suite, self.config = suite, suite.config
        self.ranks = Ranks(use_cpu=choose_hardware(self.config.runtime).device.type == "cpu")
        self.progress = Progress(silent=not self.ranks.is_main)
        self.model = Model(self.config.model, self.config.revision, self.config.runtime)
        self.sampler = Sampler(self.model)

    def run(
        self, jobs: Sequence[Job], adapters: Mapping[str, str | None] = CURRENT, title: str = ""
    ) -> list[Episode]:
        """Every job's episode, on every rank. With a title, it shows a progress bar."""
        mine = self.ranks.mine(jobs)
        with self.progress.bar(title, len(mine)) as advance:
            episodes = self.suite.run(mine, local_policies(self.sampler, adapters), advance)
        self.sampler.reset()
        return self.ranks.gather(episodes)

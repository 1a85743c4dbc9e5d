"""Two bundles on the same test tasks and faults, each with the settings that it was trained with."""

import gc
from pathlib import Path
from typing import Any

from misstep.bundle import check_roles, read_manifest
from misstep.core.errors import UserError
from misstep.eval.summary import deciding, has_too_few
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired
from misstep.rollouts.runner import RolloutRunner
from misstep.train.context import TrainContext
from misstep.types.episode import Episode


def against(runner: RolloutRunner, new: Path, old: Path, tolerance: float) -> dict[str, Any]:
    """Compare two bundles. The new one may fall short by `tolerance`, in success and in mean score."""
    played = {name: _play(runner, name, bundle) for name, bundle in (("new", new), ("old", old))}
    comparison = {"arm": "new", "baseline": "old", **paired(played["new"], played["old"])}
    if not comparison["n"] or has_too_few(comparison):
        why = next(
            episode.excluded for episodes in played.values() for episode in episodes if episode.excluded
        )
        raise UserError(
            f"{comparison['excluded']} test tasks were left out ({why}). Fix that, and compare again."
        )
    return {
        "arms": {name: measure(episodes) for name, episodes in played.items()},
        "comparisons": [comparison],
        "regressed": min(comparison["difference"], deciding(comparison)["difference"]) < -tolerance - 1e-9,
    }


def _play(given: RolloutRunner, name: str, bundle: Path) -> list[Episode]:
    gc.collect()  # So that two models are never held at once.
    config, manifest = given.config, read_manifest(bundle)
    strategy = config.strategy if ":" in manifest.strategy else manifest.strategy  # A bundle loads no code.
    held = {key: getattr(manifest, key) for key in ("model", "revision", "format", "system", "agent")}
    runner = given.with_agent(config.model_copy(update=held | {"strategy": strategy}))
    runner.environments.studied = {tool.name: tool for tool in manifest.tools}
    check_roles(bundle, manifest, runner.local)
    context = TrainContext(runner)
    if manifest.untrained:
        return context.run_untrained(runner.test_specs(), f"test: {name}")
    context.load(bundle)
    context.recall(bundle)
    return context.run(runner.test_specs(manifest.calibration), title=f"test: {name}")

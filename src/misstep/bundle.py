"""A bundle: one adapter folder for each role, and a manifest with all else that inference needs."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.files import read_versioned, write_text
from misstep.types.calibration import EVEN, Calibration, Weights
from misstep.types.episode import CRITIC
from misstep.types.probes import Probe
from misstep.types.routing import Routing
from misstep.types.settings import AgentSettings, Format, ReviewTime
from misstep.types.tools import Tool

VERSION, PROMPT_FORMAT = 2, 2
MANIFEST, MEMORY = "manifest.json", "memory.sqlite"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
SLOPE, BIAS, HOLD_BELOW = "confidence_slope", "confidence_bias", "hold_below"


class Manifest(BaseModel):
    version: int = VERSION
    model: str
    revision: str | None
    base_weights: str = ""
    """This is the base model's fingerprint. Version 1 has none."""
    prompt_format: int = PROMPT_FORMAT
    format: Format = Format.PLAN_V1
    """Version 1 had no other format, and did not name it."""
    system: str = ""
    strategy: str
    agent: AgentSettings
    roles: list[str]
    tools: list[Tool]
    thresholds: dict[str, float] = {}
    weights: dict[str, Weights] = {}
    routing: Routing | None = None
    probes: dict[str, Probe] = {}
    """Probes are keyed by role. Only an export has them."""
    step: int
    """The adapters come from this RL step."""
    critic_step: int | None = None
    """The critic's comes from this later one instead."""
    untrained: bool = False
    """No checkpoint did as well as the base model on dev tasks, so the planner's adapter changes nothing."""
    without_critic: bool = False
    """The critic did not help on dev tasks, so the strategy leaves it out. Its adapter is still there."""
    reviews_changes: bool = False
    """The critic was taught to review a change before it runs, whether or not `agent.review` has it do so."""

    @property
    def calibration(self) -> Calibration:
        slope, bias = self.thresholds.get(SLOPE, 1.0), self.thresholds.get(BIAS, 0.0)
        verdict, erred, change = map(self.weights.get, ("verdict", "erred", "change"))
        return Calibration(slope, bias, verdict, erred, change, self.thresholds.get(HOLD_BELOW, EVEN))

    def as_config(self) -> Config:
        """Return the manifest's settings, as a config that overrides can be applied to."""
        held = {key: getattr(self, key) for key in ("model", "revision", "format", "system", "agent")}
        return Config(env="", tasks="", **held)


def thresholds_of(calibration: Calibration) -> dict[str, float]:
    held = {HOLD_BELOW: calibration.hold_below} if calibration.change else {}
    return {SLOPE: calibration.slope, BIAS: calibration.bias} | held


def fill_bundle(folder: Path, manifest: Manifest, source: Path) -> None:
    """Copy the adapters and memory, and write the manifest. `source` is a checkpoint or another bundle."""
    for role in manifest.roles:
        shutil.copytree(source / role, folder / role)
    if (source / MEMORY).exists():
        shutil.copyfile(source / MEMORY, folder / MEMORY)
    write_manifest(folder, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, manifest.model_dump_json(indent=1))


def find_bundle(path: Path) -> Path:
    """Return `path` itself, or the bundle inside it if it is a run."""
    for folder in (path, path / "bundle"):
        if (folder / MANIFEST).is_file():
            return folder
    raise UserError(f"{path}: no bundle here. Give the folder of a finished run, or its bundle/.")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        manifest = Manifest.model_validate(read_versioned(path, VERSION) | {"version": VERSION})
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path}: damaged at `{key}`. Export the bundle again.") from None
    if manifest.prompt_format > PROMPT_FORMAT:
        raise UserError(f"{path}: trained on a newer prompt format than this release has. Upgrade misstep.")
    for file in (folder / role / name for role in manifest.roles for name in ADAPTER_FILES):
        if not file.is_file():
            raise UserError(f"{file}: missing, so the bundle is incomplete. Export or copy it again.")
    return manifest


def check_roles(folder: Path, manifest: Manifest, needed: Iterable[str]) -> None:
    for role in needed:
        if role not in manifest.roles:
            raise UserError(
                f"{folder} has no {role}. Give `roles.{role}` an endpoint, or set a `strategy` with none."
            )


def check_review(folder: Path, manifest: Manifest, config: Config, local: Iterable[str]) -> None:
    """Refuse to put changes to a critic that was never taught them, since it would hold every one back."""
    if config.agent.review != ReviewTime.AFTER and CRITIC in local and not manifest.reviews_changes:
        raise UserError(
            f"The critic in {folder} was not taught to review changes. Train with "
            f"agent.review={config.agent.review}, or set agent.review=after."
        )

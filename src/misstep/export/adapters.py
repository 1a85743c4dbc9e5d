"""Exporting a bundle. Every export is itself a bundle, with a model card and any further files beside it."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from misstep.bundle import Manifest, fill_bundle, find_bundle, read_manifest
from misstep.config.reader import override
from misstep.core.errors import UserError, describe
from misstep.core.files import new_folder, read_text
from misstep.core.values import one_line, shorten
from misstep.data.episode_files import read_episodes
from misstep.export.card import commands, model_card
from misstep.render import plan as prompts
from misstep.render.critic import critic_prompts
from misstep.render.log import Log
from misstep.render.native import chat_prompt, tool_schema
from misstep.run_folder import RunFolder
from misstep.types.answers import DONE
from misstep.types.episode import CRITIC, PLANNER, Episode, Prompt
from misstep.types.messages import USER, Message
from misstep.types.settings import Format
from misstep.types.task import Task

FORMATS = ("peft", "merged", "gguf")
SAMPLES = 3


def export_bundle(source: Path, out: Path, kind: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Write a bundle to `out` in the given format, and check it against the trained model.

    Overrides of `model`, `revision`, `system` and `agent.*` go into the new manifest.
    """
    bundle = find_bundle(source)
    manifest, run = read_manifest(bundle), RunFolder(bundle.resolve().parent)
    config = override(manifest.as_config(), overrides)
    manifest.model, manifest.revision, manifest.agent = config.model, config.revision, config.agent
    manifest.system = config.system
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Give a new folder.")
    is_run = run.marker.exists() and bundle.resolve() == run.bundle
    from misstep.export.weights import load_trained, probe, reference, write_weights  # It loads torch.

    model, references = load_trained(bundle, manifest), {}
    for role in manifest.roles:
        manifest.probes[role] = probe(model, _made_up(role, manifest), manifest.roles)
        references[role] = reference(model, role, _samples(role, manifest, run if is_run else None))
    del model
    with new_folder(out.resolve()) as partial:
        fill_bundle(partial, manifest, bundle)
        checks = {
            role: write_weights(kind, partial, bundle / role, manifest, expected)
            for role, expected in references.items()
        }
        trained, results = (run.config(), run.results()) if is_run else (None, None)
        results = results if results and results["step"] == manifest.step else None  # Or they are of another.
        earlier = read_text(bundle / "README.md") if (bundle / "README.md").exists() else ""
        card = model_card(manifest, trained, results, commands(kind, Path(), manifest, partial), earlier)
        (partial / "README.md").write_text(card, encoding="utf-8")
    return {
        "model": manifest.model,
        "adapters": {role: str(out / role) for role in manifest.roles},
        "checks": checks,
        "commands": commands(kind, out, manifest, out),
    }


def push(folder: Path, repository: str) -> str:
    """Upload the folder to the Hugging Face Hub, and return its URL. A new repository is private."""
    from huggingface_hub import HfApi

    try:
        url = (hub := HfApi()).create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(repo_id=url.repo_id, folder_path=folder)
    except Exception as error:  # The Hub's client raises many kinds.
        raise UserError(
            f"{folder} is written, but was not pushed ({shorten(one_line(describe(error)), 200)}). Run "
            f"`hf auth login`, then `hf upload {repository} {folder}`."
        ) from None
    return str(url)


def _samples(role: str, manifest: Manifest, run: RunFolder | None) -> list[tuple[Prompt, str]]:
    """Return the role's own turns on test tasks, or else a made-up one."""
    file = run.episodes_file("eval-trained") if run else None
    episodes = read_episodes(file) if file and file.exists() else ()
    turns = (turn for episode in episodes for turn in episode.turns if turn.role == role and turn.prompt)
    made_up = _made_up(role, manifest), "1."
    if role == PLANNER and manifest.format is Format.NATIVE:  # Its turns are stored without their prompts.
        schemas = [tool_schema(tool, manifest.agent.tool_detail) for tool in manifest.tools[:16]]
        return [
            (chat_prompt(manifest.system, schemas, [Message(USER, made_up[0][-1]["content"])], None), DONE)
        ]
    return [(turn.prompt, turn.text) for turn in islice(turns, SAMPLES)] or [made_up]


def _made_up(role: str, manifest: Manifest) -> Prompt:
    """Return a prompt whose goal is a tool's description, and so holds no text of the user's tasks."""
    goal = next((tool.description for tool in manifest.tools if tool.description), "Do it.")
    log, episode = Log(manifest.format, manifest.agent), Episode(task=Task(goal=goal))
    if role == CRITIC:
        return next(critic_prompts(log, episode, []))
    return next(prompts.planner_prompts(log, episode, manifest.tools[:16]))

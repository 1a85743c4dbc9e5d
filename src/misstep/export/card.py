"""The model card, and the commands that serve an export."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from misstep.backends.formats import load_chat
from misstep.bundle import Manifest
from misstep.config.schema import Config
from misstep.types.settings import Format

LIMITS = """\
- The adapters know only the tools, goals and prompt format that they were trained on.
- The critic can call a failed attempt solved. Check anything that matters.
- The results are of one seed, on held-out tasks from the same source as the training tasks."""
SERVED_CONTEXT = 32_768
"""vLLM does not start unless one text of its whole context fits on the card."""
VLLM_PARSERS = {
    "": "llama3_json",
    "<tool_call>": "hermes",
    "<tool_call>\n<function=": "qwen3_xml",
    "<|tool_call_start|>[": "lfm2",
    "[TOOL_CALLS] [": "mistral",
    "[TOOL_CALLS][": "mistral",
}
"""This names vLLM's parser for the text that opens a call."""


def commands(kind: str, folder: Path, manifest: Manifest, written: Path) -> dict[str, str]:
    """Return the commands that serve an export, which is now in `written` and will be in `folder`."""
    if kind == "gguf":
        base = folder / "base.gguf" if (written / "base.gguf").exists() else "BASE.gguf"
        loras = ["--lora", ",".join(str(folder / f"{role}.gguf") for role in manifest.roles)]
        return {"llama-server": shlex.join(map(str, ["llama-server", "-m", base, *loras, "--jinja"]))}
    flags = _vllm_flags(manifest)
    if kind == "merged":
        merged = folder / "merged"
        return {
            f"vllm {role}": f"vllm serve {shlex.quote(str(merged / role))} --served-model-name {role} "
            f"--dtype float32 {flags}"
            for role in manifest.roles
        }
    settings = (json.loads((written / role / "adapter_config.json").read_bytes()) for role in manifest.roles)
    rank = max(adapter["r"] for adapter in settings)
    words = [
        "vllm",
        "serve",
        manifest.model,
        *["--revision", str(manifest.revision)] * bool(manifest.revision),
    ]
    words += ["--enable-lora", "--max-loras", str(len(manifest.roles))]
    words += ["--max-lora-rank", str(next((n for n in (8, 16, 32, 64, 128, 256) if n >= rank), rank))]
    words += ["--lora-modules", *(f"{role}={folder / role}" for role in manifest.roles)]
    return {"vllm": f"{shlex.join(words)} {flags}"}


def _vllm_flags(manifest: Manifest) -> str:
    """Left to itself, vLLM listens on every address, and samples and thinks as the model's makers chose."""
    chat, context = load_chat(manifest.model, manifest.revision)
    flags = f"--host 127.0.0.1 --max-model-len {min(context, SERVED_CONTEXT)} --generation-config vllm"
    if "enable_thinking" in str(chat.tokenizer.chat_template):
        flags += """ --default-chat-template-kwargs '{"enable_thinking": false}'"""
    if manifest.format is Format.NATIVE:
        parser = VLLM_PARSERS.get(chat.template.parse.opener, "NAME")
        flags += f" --enable-auto-tool-choice --tool-call-parser {parser}"
    return flags


def model_card(
    manifest: Manifest,
    config: Config | None,
    results: dict[str, Any] | None,
    serving: dict[str, str],
    earlier: str,
) -> str:
    """Return the model card. It names no path on this machine, since it may be published.

    An export of an export has no run to ask, so it takes the results from the `earlier` card.
    """
    carried = re.search(r"^## Results\n\n(.*?)\n\n## Limits$", earlier, re.DOTALL | re.MULTILINE)
    model = Path(manifest.model).name if Path(manifest.model).is_absolute() else manifest.model
    head = {"base_model": model, "library_name": "peft", "tags": ["lora", "tool-use", "misstep"]}
    sources = filter(None, [config.tasks, *config.logs] if config else ())
    source = ", ".join(f"`{Path(name).name}`" for name in sources) or "not recorded in this bundle"
    lines = [
        f"---\n{yaml.safe_dump(head)}---",
        f"# A misstep {' and '.join(manifest.roles)} for {model}",
        "LoRA adapters that plan tool calls"
        + ", review the result and repair it" * (len(manifest.roles) > 1)
        + ".",
        "```sh\n"
        + "\n".join(["misstep serve .", *serving.values()]).replace(manifest.model, model)
        + "\n```",
        "## Data",
        f"Tasks: {source}. Tools: {', '.join(f'`{tool.name}`' for tool in manifest.tools[:50]) or 'none'}"
        + (f", and {len(manifest.tools) - 50} more." if len(manifest.tools) > 50 else "."),
        "## Method",
        "The planner is the base model, which did better on dev tasks than any checkpoint. "
        * manifest.untrained
        + "A supervised warm start on solutions, and on solutions broken on purpose"
        + (f", then {manifest.step} steps of GRPO" if manifest.step else "")
        + (f". The critic went on to step {manifest.critic_step}" if manifest.critic_step else "")
        + f". The strategy is `{Path(manifest.strategy).name}`, "
        + f"with up to {manifest.agent.max_attempts} attempts.",
        "## Results",
        carried[1] if carried and not results else _results(results),
        "## Limits",
        LIMITS,
    ]
    return "\n\n".join(lines) + "\n"


def _results(results: dict[str, Any] | None) -> str:
    if not results:
        return "None came with this bundle. Export from its run's folder to include them."
    rows = [
        f"| `{name}` | {arm['success']:.1%} | {arm['ci95'][0]:.0%} to {arm['ci95'][1]:.0%} | {arm['n']} |"
        for name, arm in results["arms"].items()
        if arm["n"]
    ]
    caveat = ["", "Nothing was executed: calls were graded against logs."] * (
        results.get("executed") is False
    )
    return "\n".join(["| Arm | Solved | 95% interval | Tasks |", "|---|---|---|---|", *rows, *caveat])

"""Copying a run's adapters and manifest to a folder of their own."""

from collections.abc import Sequence
from pathlib import Path

from misstep.bundle import Manifest, find_bundle, read_manifest, write_bundle
from misstep.config.reader import override
from misstep.core.errors import UserError


def export_adapters(source: Path, out: Path, overrides: Sequence[str] = ()) -> Manifest:
    """Overrides of `model`, `revision` and `agent.*` go into the new manifest."""
    bundle = find_bundle(source)
    manifest = read_manifest(bundle)
    config = override(manifest.as_config(), overrides)
    manifest.model, manifest.revision, manifest.agent = config.model, config.revision, config.agent
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Give a new folder.")
    write_bundle(out.resolve(), manifest, bundle)
    return manifest

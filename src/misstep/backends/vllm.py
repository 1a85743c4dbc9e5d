"""Sampling on a vLLM server, with this process's adapters loaded there under versioned names."""

import hashlib
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import torch

from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.model import WEIGHTS, Model
from misstep.backends.vllm_client import Client
from misstep.core.errors import UserError

PROBE = [{"role": "system", "content": "Reply with numbered calls."}, {"role": "user", "content": "Begin."}]
PROBE_TEMPERATURE = 2.0
"""This is far enough from 1 to tell log-probabilities taken before the temperature from those after."""
PROBE_GAP = 0.25
NOISE = 0.05


class VllmEngine:
    def __init__(self, client: Client, model: Model) -> None:
        self.model, self._client = model, client
        model.context = min(model.context, client.context or model.context)
        self.served: dict[str, Path] = {}
        """This maps each adapter to its present version's folder, whose name the server knows it by."""
        self._published: dict[str, Path] = {}
        self._root: Path | None = None

    def publish(self, adapters: Iterable[str | None]) -> dict[str, Path]:
        """Load adapters whose weights have changed, and unload what they replace.

        One rank does it for all.
        """
        for adapter in filter(None, adapters):
            folder, old = self._save(adapter), self._published.get(adapter)
            if folder == old:
                continue
            self._published[adapter] = self.served[adapter] = folder
            if old:
                self._client.unload(old.name)
                shutil.rmtree(old)
            self._client.patiently(partial(self._client.load, folder.name, folder))
            self._probe(adapter)
        return self.served

    def sample(self, adapter: str | None, completions: Sequence[Completion]) -> None:
        folder, chat = self.served[adapter] if adapter else None, self.model.chat
        name = folder.name if folder else self._client.base
        over = Event()

        def ask(completion: Completion) -> list[tuple[int, float]]:
            return self._client.patiently(
                partial(self._client.complete, name, completion, sorted(chat.stop_ids)),
                partial(self._client.load, name, folder) if folder else lambda: None,
                over,
            )

        threads = ThreadPoolExecutor(self.model.runtime.concurrency)
        try:
            for completion, reply in zip(completions, threads.map(ask, completions), strict=True):
                for token, logprob in reply:
                    if not completion.done:  # The server cannot know when the rest would go unread.
                        completion.append(token, logprob, chat)
                completion.cut |= not completion.done
        finally:
            over.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def reset(self) -> None:
        """Do nothing, since the server keeps each version's keys apart."""

    def _save(self, adapter: str) -> Path:
        if self._root is None:
            if parent := self._client.settings.adapter_dir:
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._root = Path(tempfile.mkdtemp(prefix="misstep-", dir=parent))
            self._root.chmod(0o755)  # The server may run as another user.
            weakref.finalize(self, _withdraw, self._client, self._published, self._root)
        self.model.save_adapter(adapter, new := self._root / "new")
        version = hashlib.sha256((new / WEIGHTS).read_bytes()).hexdigest()[:12]
        folder = self._root / f"{self._root.name}-{adapter}-{version}"
        if folder.exists():
            shutil.rmtree(new)
            return folder
        return new.rename(folder)

    @torch.no_grad()
    def _probe(self, adapter: str) -> None:
        """Hold a short sample from the server against this process's own log-probabilities."""
        completion = Completion(self.model.chat.encode(PROBE), 24, PROBE_TEMPERATURE, "probe")
        self.sample(adapter, [completion])
        tokens = completion.prompt + completion.ids

        def gap(name: str | None) -> float:
            with self.model.using(name):
                wanted = range(len(completion.prompt), len(tokens))
                ours = token_logprobs(self.model, [tokens], [wanted], PROBE_TEMPERATURE)
            return (ours - ours.new_tensor(completion.logprobs)).abs().mean().item()

        known = max(tokens) < self.model.base.get_input_embeddings().weight.shape[0]
        distance = gap(adapter) if known else math.inf
        if known and distance > NOISE and gap(None) < distance / 4:
            raise UserError(
                f"`vllm.url`: the server answers for the {adapter} with the bare base model. Check its log "
                "for layers that it ignored, and take those out of `lora.target_modules`."
            )
        if not distance <= PROBE_GAP:
            raise UserError(
                f"`vllm.url`: the server's log-probabilities are {distance:.2f} a token from this process's. "
                f"Start it on {self.model.name}, unquantised, with --logprobs-mode processed_logprobs."
            )


def _withdraw(client: Client, folders: dict[str, Path], root: Path) -> None:
    for folder in folders.values():
        client.unload(folder.name)
    shutil.rmtree(root, ignore_errors=True)

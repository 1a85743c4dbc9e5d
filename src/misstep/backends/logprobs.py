"""Log-probabilities of given tokens: the forward half of the training pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from misstep.backends.model import Model
from misstep.backends.pieces import into_paths
from misstep.backends.tree import Tree

CPU_HEAD_ROWS, GPU_HEAD_ROWS = 128, 1024
"""Only this many rows of logits exist at once, or a large vocabulary would take most of the memory."""


def token_logprobs(
    model: Model,
    sequences: Sequence[Sequence[int]],
    wanted: Sequence[Sequence[int]],
    temperature: float = 1.0,
) -> Tensor:
    """Return the log-probability of each wanted position of each sequence, end to end in one row."""
    return (_over_tree if model.uses_tree else _over_padding)(model, sequences, wanted, temperature)


def _over_tree(
    model: Model, sequences: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]], temperature: float
) -> Tensor:
    tree, device, held = Tree(), model.hardware.device, model.held_tokens
    # Nothing after the last wanted token can affect it.
    contexts = [
        sequence[held : max(positions, default=0)]
        for sequence, positions in zip(sequences, wanted, strict=True)
    ]
    for context in sorted(contexts, key=list):
        tree.add(context)
    choices: dict[tuple[int, int], int] = {}
    rows = []
    for sequence, context, positions in zip(sequences, contexts, wanted, strict=True):
        nodes = [*range(held), *(held + node for node in tree.add(context))]
        rows += [choices.setdefault((nodes[p - 1], sequence[p]), len(choices)) for p in positions]
    parents, targets = torch.tensor(list(choices), device=device).T
    states = [stem.hidden for stem in model.stems] + ([model.hidden(tree)] if len(tree) else [])
    # Not `hidden[parents]`, whose backward adds up repeated rows in no fixed order.
    hidden = (torch.cat(states) if held else states[0]).index_select(0, parents)
    size = CPU_HEAD_ROWS if device.type == "cpu" else GPU_HEAD_ROWS
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    chosen = torch.cat([_through_head(model, *chunk, temperature) for chunk in chunks])
    return chosen.index_select(0, torch.tensor(rows, device=device))


def _through_head(model: Model, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the targets' log-probabilities.

    A row's result depends on that row alone, so its slope is taken at once and the logits are let go.
    """
    if not hidden.requires_grad or any(weight.requires_grad for weight in model.head.parameters()):
        return _chosen(model.logits(hidden), targets, temperature)
    fixed = hidden.detach().requires_grad_()
    chosen = _chosen(model.logits(fixed), targets, temperature)
    [slope] = torch.autograd.grad(chosen.sum(), fixed)
    return chosen.detach() + ((hidden - hidden.detach()).float() * slope).sum(dim=-1)


def _over_padding(
    model: Model, sequences: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]], temperature: float
) -> Tensor:
    paths, device = into_paths([list(sequence) for sequence in sequences]), model.hardware.device
    row_of = {index: row for row, path in enumerate(paths) for index in path}
    # Padding goes on the right, where a causal model never looks.
    ids = pad_sequence([torch.tensor(sequences[path[-1]], device=device) for path in paths], batch_first=True)
    places = [(row_of[index], position) for index, positions in enumerate(wanted) for position in positions]
    rows, positions = torch.tensor(places, device=device).T
    needed, columns = (positions - 1).unique(return_inverse=True)
    logits = model.base(ids, use_cache=False, logits_to_keep=needed).logits.flatten(0, 1)
    return _chosen(
        logits.index_select(0, rows * len(needed) + columns).float(), ids[rows, positions], temperature
    )


def _chosen(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scaled = logits / temperature if temperature != 1 else logits
    return -functional.cross_entropy(scaled, targets, reduction="none")

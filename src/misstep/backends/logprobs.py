"""Log-probabilities of given tokens: the forward half of the training pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from misstep.backends.model import Model
from misstep.backends.tree import Tree


def token_logprobs(
    model: Model,
    sequences: Sequence[Sequence[int]],
    wanted: Sequence[Sequence[int]],
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The log-probability and entropy at each wanted position of each sequence, end to end in one row."""
    device = model.hardware.device
    logits, rows = (_over_tree if model.uses_tree else _over_padding)(model, sequences, wanted)
    logprobs = torch.log_softmax(logits / temperature if temperature != 1 else logits, dim=-1)
    with torch.no_grad():
        entropies = torch.cat([-(part.exp() * part).sum(-1) for part in logprobs.split(64)])
    targets = [sequence[p] for sequence, positions in zip(sequences, wanted, strict=True) for p in positions]
    index = torch.tensor(rows, device=device)
    # Not `logprobs[index, targets]`, whose backward adds up repeated rows in no fixed order.
    chosen = logprobs.flatten().index_select(
        0, index * logprobs.shape[1] + torch.tensor(targets, device=device)
    )
    return chosen, entropies[index]


def _over_tree(
    model: Model, sequences: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]]
) -> tuple[Tensor, list[int]]:
    tree = Tree()
    # Nothing after the last wanted token can affect it.
    contexts = [
        sequence[: max(positions, default=0)] for sequence, positions in zip(sequences, wanted, strict=True)
    ]
    for context in sorted(contexts, key=list):
        tree.add(context)
    needed: dict[int, int] = {}
    rows = []
    for context, positions in zip(contexts, wanted, strict=True):
        nodes = tree.add(context)
        rows += [needed.setdefault(nodes[position - 1], len(needed)) for position in positions]
    hidden = model.hidden(tree.tokens, tree.paths(range(len(tree))))
    return model.logits(hidden.index_select(0, torch.tensor(list(needed), device=hidden.device))), rows


def _over_padding(
    model: Model, sequences: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]]
) -> tuple[Tensor, list[int]]:
    # Padding goes on the right, where a causal model never looks.
    rows = [torch.tensor(sequence, device=model.hardware.device) for sequence in sequences]
    logits = model.base(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False).logits
    picked = torch.cat([logits[row, [p - 1 for p in positions]] for row, positions in enumerate(wanted)])
    return picked.float(), list(range(len(picked)))

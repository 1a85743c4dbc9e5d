"""A whole tree's attention as one sparse mask, for the training pass on a GPU.

In depth-first order a node's descendants follow it without a gap, so one number a node says who sees it.
FlexAttention skips the blocks in which nobody sees anybody, and gathers no keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from misstep.backends.tree import Tree

BLOCK = 128


@dataclass(frozen=True)
class TreeMask:
    blocks: BlockMask

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "TreeMask":
        """Build the mask of a tree whose sequences were added in sorted order."""
        after = list(range(1, len(tree) + -len(tree) % BLOCK + 1))  # Padding sees only itself.
        for node in reversed(range(len(tree))):
            if (parent := tree.parents[node]) >= 0:
                after[parent] = max(after[parent], after[node])
        ends = torch.tensor(after, device=device)
        firsts = torch.arange(0, len(after), BLOCK, device=device)
        # [query blocks, key blocks]
        needed = (firsts <= firsts[:, None]) & (firsts[:, None] < ends.view(-1, BLOCK).amax(dim=1))
        counts, order = needed.sum(dim=1), needed.int().argsort(dim=1, descending=True, stable=True)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        tables = (table.int()[None, None].contiguous() for table in (counts, order))
        return cls(BlockMask.from_kv_blocks(next(tables), next(tables), BLOCK_SIZE=BLOCK, mask_mod=sees))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        """Attend over [1, heads, tokens, width], and return [1, tokens, heads, width]."""
        tokens = query.shape[2]
        padded = (functional.pad(s, (0, 0, 0, -tokens % BLOCK)).contiguous() for s in (query, key, value))
        output = _kernel()(*padded, block_mask=self.blocks, scale=scaling, enable_gqa=True)
        return output[:, :, :tokens].transpose(1, 2)


@cache
def _kernel() -> Callable[..., Any]:
    """Compile FlexAttention, since only the compiled form is sparse."""
    return torch.compile(flex_attention)

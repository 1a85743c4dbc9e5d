"""Policies that run a model in this process."""

import os

# Huge pages for large tensors, where Linux gives them only on request. Decoding reads every weight for each
# token, and otherwise spends much of that time on page tables. torch reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

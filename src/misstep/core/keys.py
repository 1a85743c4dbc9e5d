"""Stable hashes. All randomness is keyed by them, which is what makes resume exact."""

import hashlib
import json
import random


def digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def keyed_random(*parts: object) -> random.Random:
    return random.Random(digest(*parts))

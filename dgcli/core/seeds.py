"""DomainBed's seed scheme, and the generators that make a step independent of those before it."""

import hashlib

import numpy as np


def seed_hash(*parts: object) -> int:
    """DomainBed's hash. The parts must be built-in ints, strings and lists, since their printed form is hashed."""
    return int(hashlib.md5(str(parts).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def seeded_rng(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    # Not `seed_hash`: with 31 bits, two steps of a long run would share their draws.
    digest = hashlib.sha256(f"{seed}/{purpose}/{step}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16], "big"))

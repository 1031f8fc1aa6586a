"""Continuous batching for any engine that can decode, fork and rewind sequences.

An engine supplies a `Decoder`, and a `Sampler` for each job. `Batcher` is then its `Generator`: it owns the
scheduler, the prefix cache, speculative decoding and the plugins' logits processors. Nothing here does I/O or
calls native code.
"""

from moorage.sdk.batcher._batcher import Batcher
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._host_cache import HostCacheEntry, HostKVCache
from moorage.sdk.batcher._invariants import check_invariants
from moorage.sdk.batcher._primitives import Decoder, GumbelDraw, Memory, Sampler, Span, State, Traits

__all__ = [
    "Batcher",
    "Decoder",
    "Drafter",
    "GumbelDraw",
    "HostCacheEntry",
    "HostKVCache",
    "Memory",
    "Sampler",
    "Span",
    "State",
    "Traits",
    "check_invariants",
]

"""What must hold between any two steps. Tests call this after each one; the server never does."""

from collections.abc import Iterator

from moorage.sdk.batcher._batcher import Batcher


def check_invariants(batcher: Batcher) -> None:
    """Raise `AssertionError`, naming each inconsistency in the scheduler and the caches."""
    if faults := [*_check_running(batcher), *_check_memory(batcher)]:
        raise AssertionError("; ".join(faults))


def _check_running(batcher: Batcher) -> Iterator[str]:
    sequences = batcher.scheduler.running
    busy = [slot.seq_id for slot in batcher.cache.slots if slot.busy]
    if sorted(sequence.slot.seq_id for sequence in sequences) != busy:
        yield "the busy slots are not those of the running jobs"
    for sequence in sequences:
        slot, request = sequence.slot, sequence.request
        if request in batcher.scheduler.waiting:
            yield f"the job in slot {slot.seq_id} is waiting too"
        if slot.scope != request.scope or slot.tokens != request.tokens[: len(slot.tokens)]:
            yield f"slot {slot.seq_id} holds something other than its job's tokens"
        if sequence.pending < 1:
            yield f"the job in slot {slot.seq_id} has nothing to decode"


def _check_memory(batcher: Batcher) -> Iterator[str]:
    cache = batcher.cache
    if any(len(slot.tokens) > batcher.decoder.traits.context for slot in cache.slots):
        yield "a slot is longer than the context"
    host, cached = cache.host_cache, sum(entry.size for entry in cache.host_cache)
    if host.size != cached + host.reserved or (cached and host.size > host.capacity):
        yield "the states in RAM are miscounted, or over their limit"
    if not cache.enabled and any(slot.tokens and not slot.busy for slot in cache.slots):
        yield "an idle slot holds tokens although the prefix cache is off"

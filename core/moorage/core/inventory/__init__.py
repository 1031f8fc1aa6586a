"""Finds the machine's devices and backends, and proves each pair before it is offered.

`search`, `proof`, `steps` and `matching` run in probes, which should not pay for importing asyncio.
"""

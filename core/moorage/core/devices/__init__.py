"""Discovers the machine's devices and backends, and validates each pair before it is offered.

`discovery`, `proof` and `matching` run in probes, which should not pay for importing asyncio.
"""

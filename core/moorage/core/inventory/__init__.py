"""Finds the machine's devices and backends, and proves each pair before it is offered."""

from moorage.core.inventory.machine import Machine

__all__ = ["Machine"]

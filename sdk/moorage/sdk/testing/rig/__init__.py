"""Simulated GPUs, for tests on Linux.

The real driver bindings and the real engine meet stand-in libraries through `LD_LIBRARY_PATH` and
`[backends] paths`, so the code under test cannot tell. Building the stand-ins needs a C compiler and, once,
the engine's source.
"""

from moorage.sdk.testing.rig._cards import Card
from moorage.sdk.testing.rig._ledger import Use
from moorage.sdk.testing.rig._machine import Rig

__all__ = ["Card", "Rig", "Use"]

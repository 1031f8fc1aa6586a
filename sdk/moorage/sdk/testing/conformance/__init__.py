"""Holds a plugin to the contract of each hook that it implements. `moorage plugin check` runs this."""

from moorage.sdk.testing.conformance.rules import Finding
from moorage.sdk.testing.conformance.suite import check_plugin

__all__ = ["Finding", "check_plugin"]

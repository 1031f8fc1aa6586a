"""Holds a plugin to the contract of each hook that it implements. `moorage plugin check` runs this."""

from moorage.plugins.developer.conformance.rules import Finding
from moorage.plugins.developer.conformance.suite import check_plugin

__all__ = ["Finding", "check_plugin"]

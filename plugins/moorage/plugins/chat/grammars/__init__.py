"""Grammars, in the Lark dialect of llguidance."""

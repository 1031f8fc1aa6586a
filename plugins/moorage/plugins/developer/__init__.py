"""`moorage plugin list`, `new` and `check`: the plugin author's commands."""

from collections.abc import Sequence

from moorage.sdk import Command, hookimpl


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.developer import inspection, scaffold

    return [inspection.LIST, scaffold.NEW, inspection.CHECK]

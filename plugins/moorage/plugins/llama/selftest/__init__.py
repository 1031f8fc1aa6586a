"""`moorage selftest`: tries Moorage's promises on every real device, with models that it makes itself."""

from moorage.sdk import Command, Invocation, hookimpl


@hookimpl
def moorage_register_commands() -> list[Command]:
    summary = "run a small model on every device, and print a report to paste into a bug"
    return [Command(name="selftest", help=summary, run=_run, reports=True)]


async def _run(invocation: Invocation) -> int:
    from moorage.plugins.llama.selftest.command import selftest

    return await selftest(invocation)

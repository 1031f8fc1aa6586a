"""`moorage plugin list` and `moorage plugin check`."""

from argparse import ArgumentParser

from moorage.sdk import SDK_VERSION, Command, Invocation, MoorageError, NotFoundError
from moorage.sdk.terminal import print_json, print_table


async def _list(invocation: Invocation) -> int:
    plugins, hooks = invocation.plugins, invocation.hook_order
    problems = [plugin.problem for plugin in plugins if plugin.problem]
    if invocation.args.json:
        print_json({"sdk": SDK_VERSION, "plugins": plugins, "hooks": hooks})
        return int(bool(problems))
    print_table(
        ("PLUGIN", "FROM", "STATE"), [(p.name, f"{p.distribution} {p.version}", p.state) for p in plugins]
    )
    print()
    print_table(
        (f"HOOK (SDK {SDK_VERSION})", "CALLED IN THIS ORDER"), [(h, ", ".join(p)) for h, p in hooks.items()]
    )
    for problem in problems:
        print(f"\n{problem.message}\n  Fix: {problem.remedy}")
    return int(bool(problems))


async def _check(invocation: Invocation) -> int:
    from moorage.plugins.developer.conformance import check_plugin

    args = invocation.args
    _require_loaded(invocation, args.name)
    async with invocation.host() as host:
        model = await host.resolve(args.model, invocation.caller) if args.model else None
        findings = await check_plugin(host, args.name, model)
    if not findings:
        raise MoorageError(f'Plugin "{args.name}" implements no hook.', "Mark its functions with @hookimpl.")
    if args.json:
        print_json({"findings": findings})
    else:
        for finding in findings:
            verdict = "FAIL" if finding.failure else "skip" if finding.skipped else "ok"
            note = finding.failure or finding.skipped
            print(f"{verdict:4}  {finding.hook} {finding.rule}" + (f": {note}" if note else ""))
    return int(any(finding.failure for finding in findings))


def _require_loaded(invocation: Invocation, name: str) -> None:
    plugin = next((plugin for plugin in invocation.plugins if plugin.name == name), None)
    if plugin is None:
        raise NotFoundError(
            f'No plugin "{name}" is installed.',
            "Install its package into Moorage's environment; `moorage plugin list` shows those that are.",
        )
    if plugin.problem:
        raise MoorageError(plugin.problem.message)
    if plugin.state == "disabled":
        raise MoorageError(f'Plugin "{name}" is disabled.', "Take it out of `disable` under [plugins].")


def _configure_check(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--model", help="a model that the plugin serves, so that more rules apply")


LIST = Command(
    name="plugin list",
    help="show the plugins, and who implements each hook",
    run=_list,
    reports=True,
    shows_problems=True,
)
CHECK = Command(
    name="plugin check",
    help="hold a plugin to the contract of each hook that it implements",
    run=_check,
    configure=_configure_check,
    reports=True,
    shows_problems=True,
)

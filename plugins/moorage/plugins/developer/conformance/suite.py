"""Runs the rules, each where its hook really runs."""

from moorage.plugins.developer.conformance import child_rules, server_rules
from moorage.plugins.developer.conformance.rules import Finding, Subject, finding
from moorage.sdk import Host, Model, MoorageError


async def check_plugin(host: Host, plugin: str, model: Model | None = None) -> list[Finding]:
    """`host` is a command's own. A `model` that the plugin serves lets more rules apply."""
    findings: list[Finding] = []
    for hook in {**child_rules.RULES, **server_rules.RULES}:
        if plugin not in host.plugins.implementers(hook):
            continue
        if hook in child_rules.RULES:
            findings += await _judge_in_child(host, child_rules.Trial(plugin, hook, model))
        subject = Subject(plugin, hook, host.plugins, host.config, model)
        for rule in server_rules.RULES.get(hook, ()):
            try:
                await rule(subject, host)
                findings.append(finding(hook, rule, None))
            except Exception as error:
                findings.append(finding(hook, rule, error))
    return findings


async def _judge_in_child(host: Host, trial: child_rules.Trial) -> list[Finding]:
    try:
        return await host.in_child(child_rules.judge_here, trial, seconds=host.config.backends.probe_timeout)
    except MoorageError as error:
        failure = f"{error} {error.details.get('log', '')}".strip()
        return [Finding(hook=trial.hook, rule="neither crashes nor hangs", failure=failure)]

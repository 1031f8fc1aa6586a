"""Plans memory by asking the engine for dry runs, and shows plans with `moorage plan`."""

from collections.abc import Sequence

from moorage.sdk import Command, Demand, Device, Measure, Plan, hookimpl


@hookimpl
def moorage_plan_memory(demand: Demand, devices: Sequence[Device], measure: Measure) -> Plan:
    from moorage.plugins.planner.planning import plan_memory

    return plan_memory(demand, devices, measure)


@hookimpl
def moorage_register_commands() -> list[Command]:
    from moorage.plugins.planner.command import PLAN

    return [PLAN]

"""Plans memory by asking the engine for dry runs, and shows plans with `moorage plan`."""

from collections.abc import Sequence

from moorage.sdk import Command, Demand, Device, Measure, Plan, Predict, hookimpl


@hookimpl
def moorage_plan_memory(
    demand: Demand, devices: Sequence[Device], measure: Measure, predict: Predict
) -> Plan:
    from moorage.plugins.planner.planning import plan_memory

    return plan_memory(demand, devices, measure, predict)


@hookimpl
def moorage_register_commands() -> list[Command]:
    from moorage.plugins.planner.command import PLAN

    return [PLAN]

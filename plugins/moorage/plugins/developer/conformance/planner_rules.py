"""Rules for `moorage_plan_memory`, on a model and devices that exist on paper."""

from moorage.plugins.developer.conformance.rules import NotApplicableError, Subject, require, typed
from moorage.sdk import Device, Plan, Policy
from moorage.sdk.testing import planning


def makes_plans_that_core_accepts(subject: Subject) -> None:
    machines = [planning.devices(*sizes) for sizes in ((), (24,), (4,), (8, 8), (0.5, 24), (24, 24, 24))]
    _plans(subject, "auto", machines)


def keeps_to_the_gpu_policy(subject: Subject) -> None:
    for plan in _plans(subject, "gpu", [planning.devices(), planning.devices(4)]):
        require(plan.placement.reasons, "it refused without a reason")


def says_when_nothing_fits(subject: Subject) -> None:
    for plan in _plans(subject, "auto", [planning.devices(2, ram_gib=2)]):
        require(plan.placement.reasons, "it refused without a reason")


def _plans(subject: Subject, policy: Policy, machines: list[list[Device]]) -> list[Plan]:
    demand, plans = planning.demand(policy), []
    for devices in machines:
        if answer := subject.call(
            demand=demand, devices=devices, measure=planning.measure, predict=lambda _: None
        ):
            plans.append(typed(answer, Plan))
            fault = planning.fault(plans[-1], demand, devices)
            require(fault is None, f"with {len(devices) - 1} GPUs, {fault}")
    if not plans:
        raise NotApplicableError("it left these cases to the next planner")
    return plans


RULES = [makes_plans_that_core_accepts, keeps_to_the_gpu_policy, says_when_nothing_fits]

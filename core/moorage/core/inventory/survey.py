"""Asks the plugins in a probe, so that one that crashes or hangs costs no other its devices."""

from moorage.core.children.pool import Children
from moorage.core.errors import ChildTimeoutError, MoorageError, Problem
from moorage.core.inventory.matching import identity
from moorage.core.inventory.probing import TIMEOUT_REMEDY, Patience, last_words, run_probe
from moorage.core.inventory.search import DISCOVER, Orders, Survey, survey_here
from moorage.core.types.hardware import Discovery
from moorage.core.types.settings import Config


async def take_survey(children: Children, config: Config, ids: dict[str, str], patience: Patience) -> Survey:
    """One probe asks every plugin. If one brings it down, the next asks all but that one. Adds to `ids`."""
    failures: dict[str, Problem] = {}
    begun: set[str] = set()

    def allowance(step: str) -> float:
        begun.add(step)
        return patience.allowance(step, config.backends.probe_timeout)

    while True:
        try:
            orders = Orders(skip=tuple(failures), ids=ids)
            survey = await run_probe(children, survey_here, orders, allowance)
            break
        except MoorageError as error:
            step = str(error.details["step"])
            if not step or step in failures:
                return Survey(problems=[_failure("The probe that lists devices", error)])
            if isinstance(error, ChildTimeoutError):
                patience.timed_out(step)
            hook, plugin = step.split(" ", 1)
            sought = "devices" if hook == DISCOVER else "backends"
            failures[step] = _failure(f'The search for {sought} by plugin "{plugin}"', error)
    ids.update((identity(device), device.id) for device in survey.devices)
    for step in begun - failures.keys():
        patience.answered(step)
    for step, problem in failures.items():
        hook, plugin = step.split(" ", 1)
        if hook == DISCOVER:
            survey.discoveries[plugin] = Discovery(problems=(problem,))
        else:
            survey.problems.append(problem)
    return survey


def _failure(subject: str, error: MoorageError) -> Problem:
    if isinstance(error, ChildTimeoutError):
        return Problem(
            code="probe_timeout",
            message=f"{subject} timed out, so what it would find is unknown. {error.cause}",
            remedy=TIMEOUT_REMEDY,
        )
    return Problem(
        code="probe_crashed",
        message=f"{subject} crashed. {last_words(error)}",
        remedy="Reinstall the driver that it loads, or switch the plugin off with `disable` under [plugins].",
    )

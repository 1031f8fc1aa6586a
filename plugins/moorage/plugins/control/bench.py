"""`moorage bench`: a model's speeds as measured, beside what `moorage plan` predicts."""

from argparse import ArgumentParser, ArgumentTypeError

from moorage.sdk import Command, Invocation
from moorage.sdk.terminal import print_json, print_table

_MOST_ROUNDS = 100


def _configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name or a GGUF file")
    add("--rounds", metavar="N", type=_rounds, default=3, help="each figure is the median of N (3)")
    add("--no-streams", action="store_true", help="leave out four replies at once")


def _rounds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_ROUNDS):
        raise ArgumentTypeError(f"it must be from 1 to {_MOST_ROUNDS}")
    return int(text)


async def _run(invocation: Invocation) -> int:
    from moorage.plugins.control.session import open_session
    from moorage.plugins.control.speeds import measure

    args = invocation.args
    async with open_session(invocation, args.model) as session:
        speeds = await measure(session, args.model, args.rounds, streams=not args.no_streams)
    if args.json:
        print_json(speeds)
        return 0
    rows = [
        ("one reply", speeds.tokens_per_second, speeds.predicted_tokens_per_second),
        ("reading a prompt", speeds.prompt_tokens_per_second, speeds.predicted_prompt_tokens_per_second),
        ("four replies at once", speeds.four_streams_tokens_per_second, None),
    ]
    print(f"{speeds.model}, on {speeds.runs_on}\n")
    print_table(
        ("TOKENS/S", "MEASURED", "PREDICTED"),
        [(title, _rate(measured), _rate(predicted)) for title, measured, predicted in rows if measured],
    )
    return 0


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.{1 if rate < 100 else 0}f}"


COMMAND = Command(
    name="bench",
    help="measure a model's speed, beside the prediction",
    run=_run,
    configure=_configure,
    reports=True,
)

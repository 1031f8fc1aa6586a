"""The members as a caller may see them, for `GET /moorage/pool`, `moorage pool` and the dashboard."""

from msgspec import Struct

from moorage.plugins.pool.choice import Report
from moorage.sdk import Caller, Command, Invocation, MoorageError, NotFoundError, format_bytes
from moorage.sdk.terminal import print_json, print_table, printable

PATH = "/moorage/pool"


class ModelView(Struct, frozen=True, kw_only=True):
    name: str
    size_bytes: int
    state: str
    """`loaded`, `on disk` or `failing`."""
    requests: int
    tokens_per_second: float | None
    """None until it has been measured."""


class MemberView(Struct, frozen=True, kw_only=True):
    name: str
    state: str
    """`up`, `draining`, `unreachable` or `down`. Without Valkey, `degraded` and `unknown`."""
    devices: tuple[str, ...]
    free_bytes: int
    total_bytes: int
    models: list[ModelView]


class PoolView(Struct, frozen=True):
    answered_by: str
    members: list[MemberView]


def member(report: Report, state: str, caller: Caller) -> MemberView:
    is_down = state == "down"
    models = [
        ModelView(
            name=report.listings[name].name,
            size_bytes=report.listings[name].size_bytes,
            state="failing" if offer.failing else "loaded" if offer.loaded and not is_down else "on disk",
            requests=0 if is_down else offer.requests + offer.background,
            tokens_per_second=round(offer.tokens_per_second, 1) if offer.measured else None,
        )
        for name, offer in sorted(report.offers.items())
        if caller.may_use(name)
    ]
    return MemberView(
        name=report.url.partition("://")[2],
        state="draining" if report.draining and not is_down else state,
        devices=report.devices,
        free_bytes=report.free_bytes,
        total_bytes=report.total_bytes,
        models=models,
    )


async def _pool(invocation: Invocation) -> int:
    from moorage.sdk.client import ApiClient

    async with invocation.server() as http:
        address = invocation.config.server.listen
        if http is None:
            remedy = "Start one with `moorage serve`, or set MOORAGE_HOST."
            raise MoorageError(f"No Moorage server is running at {address}.", remedy)
        try:
            pool = await ApiClient(http).call("GET", PATH, None, PoolView)
        except NotFoundError as error:
            remedy = "Set `valkey` and `secret` under [plugins.pool] in its config."
            raise MoorageError(f"The server at {address} is in no pool.", remedy) from error
    if invocation.args.json:
        print_json(pool)
    else:
        _print(pool.members)
    return 0


def _print(members: list[MemberView]) -> None:
    rows = [
        (
            m.name,
            m.state,
            ", ".join(m.devices),
            f"{format_bytes(m.free_bytes)} of {format_bytes(m.total_bytes)}",
        )
        for m in members
    ]
    print_table(("MEMBER", "STATE", "DEVICES", "FREE"), rows)
    print()
    models = [
        (
            printable(model.name),
            m.name,
            format_bytes(model.size_bytes),
            model.state,
            str(model.requests),
            _speed(model),
        )
        for m in members
        for model in m.models
    ]
    print_table(("MODEL", "MEMBER", "SIZE", "STATE", "REQUESTS", "TOKENS/S"), sorted(models))


def _speed(model: ModelView) -> str:
    return f"{model.tokens_per_second:,.1f}" if model.tokens_per_second else "-"


COMMAND = Command(
    name="pool", help="show the members of the server's pool, and their models", run=_pool, reports=True
)

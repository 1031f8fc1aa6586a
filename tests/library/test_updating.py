"""`moorage pull --all`."""

import asyncio

from moorage.sdk.testing import run_cli
from tests.library.samples import content, write_gguf


async def test_only_what_was_pulled_and_has_changed_is_updated(machine, registry, hub, cdn, small, tmp_path):
    newer = write_gguf(tmp_path / "newer.gguf", seed=9).read_bytes()
    gone, same, stale = (
        registry.publish(f"{name}:latest", ("model", small)) for name in ("gone", "same", "stale")
    )
    for reference in (gone, same, stale, on_hub := hub.publish("o/r", {"m.gguf": small})):
        await machine.pull(reference)
    await machine.copy(same, copied := registry.publish("copied:latest", ("model", newer)))
    await machine.create(made := hub.publish("o/made", {"m.gguf": newer}), f"FROM {same}")
    del registry.manifests["gone:latest"]
    registry.publish("stale:latest", ("model", newer))
    hub.publish("o/r", {"m.gguf": newer})

    done = await asyncio.to_thread(run_cli, "pull", "--all", home=machine.home)
    assert done.stdout.splitlines() == [
        f"{same} is up to date",
        f"Updated {stale}",
        f"Updated {on_hub}:latest",
    ]
    assert done.returncode == 1 and f"{gone} was not updated" in done.stderr
    for reference in (gone, same, copied, made, stale, on_hub):
        assert content(await machine.find(reference)) == (newer if reference in (stale, on_hub) else small)

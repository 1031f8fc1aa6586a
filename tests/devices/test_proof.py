"""The parts of validation that need no process: the arithmetic, the matching and the retries."""

import numpy as np
import pytest

from moorage.core.devices.discovery import Discovered
from moorage.core.devices.matching import bind, environment_for
from moorage.core.devices.probes import Timeouts
from moorage.core.devices.proof import check_product
from moorage.core.devices.validation import Validator
from moorage.sdk import (
    Backend,
    BackendError,
    ChildCrashedError,
    ChildTimeoutError,
    Config,
    Device,
    EngineDevice,
)

GPU = EngineDevice(handle="Gpu0", name="GPU", kind="discrete")


class Multiplier:
    precise_weight_types = ("f32", "f16", "q8_0")

    def __init__(self, function):
        self.function = function

    def multiply(self, device, weights, inputs, weight_type):
        return self.function(weights, inputs)


class Clock:
    now = 0

    def __call__(self):
        return self.now


def device(number, **fields):
    return Device(id=f"acme:{number}", name="GPU", kind="discrete", total_bytes=1, free_bytes=1, **fields)


def rounded(weights, levels):
    blocks = weights.reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / levels
    return (np.round(blocks / step) * step).reshape(weights.shape)


def in_half_precision(weights, inputs):
    terms = inputs.astype(np.float16)[:, None, :] * weights.astype(np.float16)
    return np.cumsum(terms, axis=2, dtype=np.float16)[:, :, -1]


def one_entry(change):
    def function(weights, inputs):
        product = inputs @ weights.T
        product[-1, -1] += change
        return product

    return function


@pytest.mark.parametrize("batch", [1, 150])
@pytest.mark.parametrize(
    ("weight_type", "function"),
    [
        ("f16", in_half_precision),
        ("q8_0", lambda w, x: in_half_precision(rounded(w, 127), rounded(x, 127))),
        ("q4", lambda w, x: x @ rounded(w, 7).T),
    ],
)
def test_honest_rounding_passes(weight_type, function, batch):
    assert check_product(Multiplier(function), GPU, weight_type, batch) is None


@pytest.mark.parametrize(
    ("weight_type", "function", "complaint"),
    [
        ("f32", lambda w, x: x @ w.T * 1.05, "off by 5% on average"),
        ("f16", lambda w, x: x @ w.T * 1.05, "off by 5% on average"),
        ("q8_0", lambda w, x: x @ rounded(w, 7).T, "off by"),
        ("f32", one_entry(4), "at worst"),
        ("f32", lambda w, x: w @ x.T, "has the shape"),
        ("q4", lambda w, x: x @ w.T * 0, "off by 100%"),
        ("q4", one_entry(np.nan), "NaN"),
        ("q4", lambda w, x: x @ np.roll(w, 1, axis=0).T, "off by"),
    ],
)
def test_a_wrong_product_fails(weight_type, function, complaint):
    with pytest.raises(BackendError, match=complaint) as caught:
        check_product(Multiplier(function), GPU, weight_type, 64)
    assert caught.value.details["problem"] == "wrong_result"


def test_devices_are_matched_by_uuid_or_address_never_by_position_or_name():
    ours = [
        device(0, pci="0000:0a:00.0"),
        device(1, uuid="GPU-ab", pci="0000:0b:00.0"),
        device(2, uuid="GPU-c"),
    ]
    theirs = [
        EngineDevice(handle="0", name="GPU", kind="discrete", pci="0000:0b:00.0"),
        EngineDevice(handle="1", name="GPU", kind="discrete", uuid="GPU-AB"),
        EngineDevice(handle="2", name="GPU", kind="discrete", pci="0000:0A:00.0"),
        EngineDevice(handle="3", name="CPU", kind="cpu"),
    ]
    assert {name: shown.handle for name, shown in bind(theirs, ours).items()} == {
        "acme:0": "2",
        "acme:1": "1",
    }


def test_a_device_with_no_address_is_matched_by_name_unless_that_is_shared():
    twin = EngineDevice(handle="Gpu1", name="GPU", kind="discrete")
    assert bind([GPU], [device(0)]) == {"acme:0": GPU}
    assert bind([GPU, twin], [device(0), device(1, handle="Gpu1")]) == {"acme:1": twin}


def test_a_child_is_shown_its_own_devices_and_no_other_vendors():
    first, second, other = (device(n, visibility={name: f"u{n}"}) for n, name in enumerate("AAB"))
    assert environment_for([second, first], [first, second, other]) == {"A": "u1,u0", "B": ""}


def test_what_keeps_hanging_gets_short_tries_and_now_and_then_a_full_one():
    clock = Clock()
    timeouts = Timeouts(clock)
    allowances = []
    for clock.now in (0, 30, 60, 200, 400, 430):
        allowances.append(timeouts.seconds("driver", 30))
        timeouts.record("driver", timed_out=True)
    timeouts.record("driver", timed_out=False)
    assert [*allowances, timeouts.seconds("driver", 30)] == [30, 30, 5, 5, 30, 5, 30]


@pytest.mark.parametrize(
    ("error", "tried_at"),
    [(ChildCrashedError, [0, 1, 3, 7, 15, 31, 63, 123, 183]), (ChildTimeoutError, list(range(200)))],
)
async def test_a_crash_is_tried_again_ever_less_often_and_a_timeout_always(monkeypatch, error, tried_at):
    clock, tries = Clock(), []

    async def fail(*_):
        tries.append(clock.now)
        raise error("It failed.")

    monkeypatch.setattr("moorage.core.devices.validation.run_probe", fail)
    validator, backend = (
        Validator({}, clock),
        Backend(name="one", engine="acme", kind="acme", devices=("acme:0",)),
    )
    for clock.now in range(200):
        await validator.validate_all(Config(home=""), Discovered(unprovided=[device(0)], backends=[backend]))
    assert tries == tried_at

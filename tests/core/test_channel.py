"""A child's end of the pipes, with no help from the signals that Linux sends when the server dies."""

import subprocess
import sys

import pytest

from moorage.core.process.wire import frame

CHILD = """
import threading
from moorage.core.process.channel import Channel
channel = Channel()
channel.deliver = lambda message: 1 / 0
channel.send("ready")
threading.Event().wait()
"""


@pytest.mark.parametrize(("sent", "status"), [(frame("cut short")[:-1], 0), (frame("whole"), 1)])
def test_a_child_ends_with_its_reader(sent, status):
    with subprocess.Popen(
        [sys.executable, "-c", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.read(len(frame("ready"))) == frame("ready")
            child.communicate(sent, timeout=60)
        finally:
            child.kill()
    assert child.returncode == status

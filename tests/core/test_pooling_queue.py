"""The order in which a runner embeds its requests' inputs."""

from unittest.mock import Mock

import numpy as np

from moorage.core.runner.embeddings import PoolingQueue, Work
from moorage.sdk import BACKGROUND_PRIORITY


def test_background_work_takes_short_steps_gives_way_and_does_not_starve():
    steps = []

    def compute(inputs):
        steps.append([tokens[0] for tokens in inputs])
        return np.ones((len(inputs), 2))

    queue = PoolingQueue(compute, Mock())
    for task in (101, 102, 103):
        queue.waiting[task] = Work([[task] * 256] * 9, Mock(), BACKGROUND_PRIORITY)
    queue.step()
    queue.step()
    for task in range(1, 11):
        queue.waiting[task] = Work([[task]], Mock(), 0)
        queue.step()
    assert steps == [[101, 102], [103, 101], *([task] for task in range(1, 9)), [9, 102], [10]]

from contextlib import ExitStack, closing

import pytest
from filelock import FileLock

from moorage.sdk.testing import run_cli
from tests.rpc.workers import Worker


@pytest.fixture(scope="session")
def rpc_config(tmp_path_factory):
    """Names the real RPC module, built by the real command. Only a machine's first run compiles it."""
    home = tmp_path_factory.mktemp("rpc")
    with FileLock(home.parent.parent / "rpc-build.lock"):  # a build refuses to run beside another
        built = run_cli("backend", "build", "rpc", home=home)
    assert built.returncode == 0, built.stderr
    return f'[backends]\npaths = ["{home / "backends"}"]\n'


@pytest.fixture
def start_worker(rpc_config, tmp_path_factory):
    with ExitStack() as workers:

        def start(*args, config="", env=None, backends=None):
            home = tmp_path_factory.mktemp("worker")
            if backends:
                (home / "backends").symlink_to(backends)
            settings = f"{rpc_config}[plugins.rpc.worker]\nthreads = 1\n{config}"
            return workers.enter_context(closing(Worker(home, settings, args, env or {})))

        yield start

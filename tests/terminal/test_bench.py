import json

import pytest

from moorage.sdk.testing import run_cli

SMALL = "[defaults]\nthreads = 1\ncontext = 128"


def test_bench_gives_each_speed_beside_its_prediction(chat_model, tmp_path):
    done = run_cli(
        "bench", str(chat_model), "--rounds", "1", "--no-streams", "--json", home=tmp_path, config=SMALL
    )
    speeds = json.loads(done.stdout)
    assert speeds.pop("four_streams_tokens_per_second") is None
    assert (speeds.pop("model"), speeds.pop("runs_on")) == (str(chat_model), "CPU")
    assert len(speeds) == 4 and all(rate > 0 for rate in speeds.values())


def test_bench_asks_the_running_server(server, tmp_path):
    done = run_cli("bench", "witness", "--rounds", "1", home=tmp_path, env={"MOORAGE_HOST": server.url})
    assert done.returncode == 0 and "four replies at once" in done.stdout


@pytest.mark.parametrize(
    ("args", "said"), [(["absent"], "absent"), (["m", "--rounds", "0"], "from 1 to 100")]
)
def test_bench_refuses_clearly(tmp_path, args, said):
    done = run_cli("bench", *args, home=tmp_path)
    assert done.returncode and said in done.stderr and "Traceback" not in done.stderr

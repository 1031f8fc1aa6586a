import json

from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.llama.backends.rpc.provider import read_status
from moorage.plugins.llama.backends.rpc.settings import parse_address
from moorage.plugins.llama.backends.rpc.status import STATUS_VERSION, WorkerStatus
from moorage.sdk import ConfigError
from moorage.sdk.backends import engine_version

values = st.recursive(st.none() | st.integers() | st.text(), st.lists, max_leaves=4)
fields = st.dictionaries(st.sampled_from(WorkerStatus.__struct_fields__), values)
OURS = {"version": STATUS_VERSION, "engine_version": engine_version()}


@given(st.text() | st.text("aZ0159.:/-_ ,"))
def test_an_address_is_refused_or_reads_back_as_itself(text):
    try:
        host, port = parse_address(text)
    except ConfigError as error:
        assert error.remedy
    else:
        assert parse_address(f"{host}:{port}") == (host, port)
        assert port <= 65535
        assert not set(host) & set(",:/ ")  # the engine and the environment split on these


@given(st.binary() | fields.map(lambda given: json.dumps(OURS | given).encode()))
def test_any_answer_is_a_status_or_an_explained_problem(body):
    answer = read_status("127.0.0.1:1", body)
    assert isinstance(answer, WorkerStatus) or answer.code == "worker_incompatible"

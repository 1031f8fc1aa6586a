import pytest

from moorage import sdk
from moorage.core.config.tables import File
from moorage.plugins.diagnostics.schema import config_schema

GADGET = '''
from moorage.sdk import Bytes, DefaultSettings, Manifest, Settings, hookimpl

class GadgetSettings(Settings):
    buffer: Bytes = 0
    """How much to keep."""
    low: int = 0
    high: int = 10

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low is above high")

manifest = Manifest(settings=GadgetSettings)

@hookimpl
def moorage_default_settings(environment):
    keys = {"GADGET_SLOTS": "parallel", "GADGET_CONTEXT": "context"}
    values = {name: {"defaults": {keys[name]: environment[name]}} for name in keys if name in environment}
    return DefaultSettings(values=values, variables=(*keys, "GADGET_DEBUG"), prefixes=("GADGET_",))
'''


@pytest.fixture(autouse=True)
def gadget(install):
    install("gadget", GADGET)


def test_a_plugin_gets_its_own_table_with_units_resolved(read):
    startup = read("[plugins.gadget]\nbuffer = '2KiB'")
    kind = startup.plugins.manifests["gadget"].settings
    assert startup.config.plugin_settings("gadget", kind) == kind(buffer=2048)


def test_a_required_key_is_named_when_the_whole_table_is_absent(read):
    class Keyed(sdk.Settings):
        secret: str

    with pytest.raises(sdk.ConfigError, match=r"\[plugins.gadget\].*`secret`"):
        read("").config.plugin_settings("gadget", Keyed)


def test_a_plugins_table_is_checked_by_its_own_type(refusal):
    assert refusal("[plugins.gadget]\nbufer = 1") == (
        'moorage.toml, line 2: unknown key "bufer" in [plugins.gadget]. Did you mean "buffer"?'
    )
    assert (
        refusal("[plugins.gadget]\nlow = 11") == "moorage.toml, line 1: [plugins.gadget]: low is above high."
    )


def test_a_plugins_table_is_in_the_schema(read):
    tables = config_schema(File, read().plugins.manifests)["properties"]["plugins"]["properties"]
    assert tables["gadget"]["properties"]["buffer"]["description"] == "How much to keep."


def test_a_disabled_plugin_is_not_loaded_and_may_keep_its_table(read):
    startup = read("[plugins]\ndisable = ['gadget']\n[plugins.gadget]\nlow = 1", GADGET_SLOTS="7")
    assert "gadget" not in startup.plugins.manifests
    assert startup.config.disabled_plugins == ("gadget",)
    assert startup.config.defaults.parallel == 4


def test_the_file_wins_over_a_plugins_variables(read):
    startup = read("[models.a]\nparallel = 2\n[models.b]", GADGET_SLOTS="7", GADGET_CONTEXT="4k")
    assert [(m.parallel, m.context) for m in startup.config.models.values()] == [(2, 4096), (7, 4096)]
    assert startup.problems == ()


def test_a_bad_variable_is_reported_and_costs_only_itself(read):
    startup = read(GADGET_SLOTS="many", GADGET_CONTEXT="4k")
    [problem] = startup.problems
    assert (problem.code, problem.severity) == ("bad_setting", "fault")
    assert problem.message.startswith('GADGET_SLOTS is ignored: defaults.parallel: "many"')
    assert (startup.config.defaults.parallel, startup.config.defaults.context) == (4, 4096)


def test_a_plugin_that_answers_nonsense_is_named(read, install):
    install("odd", "from moorage.sdk import hookimpl\n@hookimpl\ndef moorage_default_settings(): return {}")
    assert any('"odd" gave a dict' in problem.message for problem in read().plugins.problems)


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("USE_GPU", 'placement = "gpu"'),
        ("GADGET_FORCE_GPU", 'placement = "gpu"'),
        ("GADGET_SLOT", "GADGET_SLOTS"),
        ("MOORAGE_HOTS", "MOORAGE_HOST"),
    ],
)
def test_an_invented_variable_is_reported_without_its_value(read, variable, remedy):
    [problem] = read(**{variable: "hunter2"}, GADGET_DEBUG="1", GPU_MAX_HEAP_SIZE="1", PATH="/bin").problems
    assert problem.code == "unknown_setting"
    assert variable in problem.message
    assert remedy in problem.remedy
    assert "hunter2" not in repr(problem)


def test_moorages_own_variables_lie_above_the_file(read, tmp_path):
    config = read(
        "[server]\nlisten = ':1'\napi_keys = ['a']", MOORAGE_HOST=":2", MOORAGE_API_KEYS="b, c"
    ).config
    assert (config.server.listen, config.server.api_keys) == (":2", ("a", "b", "c"))
    assert config.home == str(tmp_path / "home")


@pytest.mark.parametrize(("variable", "value"), [("MOORAGE_HOST", "a:b"), ("MOORAGE_API_KEYS", "clé")])
def test_a_bad_value_in_one_of_them_stops_the_start(refusal, variable, value):
    assert refusal("", **{variable: value}).startswith(variable)

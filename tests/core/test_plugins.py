"""Each of pluggy's traps, met through real entry points."""

import pytest

from moorage.core.plugins import PluginManager
from moorage.sdk.testing import install_plugin, run_cli
from tests.core import talk

HEADER = "from moorage.sdk import *\n"
LISTS = "@hookimpl\ndef moorage_list_models(): return ['{}']\n"


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    """Each plugin gets a name of its own, as a module is imported only once in a process."""

    def add(name, source):
        name = f"{name}{abs(hash(request.node.name))}"
        install_plugin(tmp_path, name, HEADER + source)
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return add


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def broken(:", "SyntaxError"),
        ("@hookimpl\ndef moorage_list_modles(): ...", "Did you mean moorage_list_models?"),
        ("def moorage_list_models(): ...", "lacks the @hookimpl decorator"),
        ("@hookimpl\nasync def moorage_list_models(): ...", "never awaited"),
        ("@hookimpl\ndef moorage_list_models(confg): ...", "never be given 'confg'"),
        ("@hookimpl\ndef moorage_list_models(confg=None): ...", "never be given 'confg'"),
        ("@hookimpl\ndef moorage_list_models(*, config): ...", "never be given 'config'"),
        ("manifest = Manifest(requires='>=99')", "needs SDK >=99"),
        ("@hookimpl(wrapper=True)\ndef moorage_resolve_model(): return (yield)", "would see nothing"),
        ("@hookimpl(hookwrapper=True)\ndef moorage_observe(): yield", "would see nothing"),
        (
            "class Mine(Settings): context: int = 0\nmanifest = Manifest(model_settings=Mine)",
            'the model key "context", which "core" already has',
        ),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_load(install, source, cause):
    names = [install("a", LISTS.format("a")), install("b", source), install("c", LISTS.format("c"))]
    registry = PluginManager()
    (problem,) = registry.problems
    assert problem.code == "plugin_failed"
    assert names[1] in problem.message and cause in problem.message
    assert registry.implementers("moorage_list_models")[:2] == [names[2], names[0]]


def test_a_plugin_that_asks_for_an_earlier_sdk_runs(install):
    name = install("a", "manifest = Manifest(requires='==0.1')")
    assert name in PluginManager().manifests


def test_a_wrapper_sees_what_the_other_plugins_answer(install):
    install("a", "@hookimpl\ndef moorage_load_tokenizer(): return 'theirs'")
    install("b", "@hookimpl(wrapper=True)\ndef moorage_load_tokenizer(): return f'around {(yield)}'")
    assert PluginManager().call_first("moorage_load_tokenizer", config=None, model=None) == "around theirs"


def test_a_hook_that_raises_costs_no_other_its_answer(install):
    good = install("a", LISTS.format("a"))
    bad = install("b", "@hookimpl\ndef moorage_list_models(): raise OSError('disk on fire')")
    registry = PluginManager(
        disabled=[p.name for p in PluginManager().installed if p.name not in (good, bad)]
    )
    assert list(registry.call_each("moorage_list_models", config=None)) == [(good, ["a"])]
    assert "disk on fire" in next(iter(registry.problems)).message


def test_two_plugins_that_claim_one_route_or_command_are_reported(serve, tmp_path):
    source = """
@hookimpl
def moorage_register_routes(): return [Route(path="/health", handler=None)]

@hookimpl
def moorage_register_commands(): return [Command(name="serve", help="", run=None)]
"""
    server = serve(talk.LEAN + talk.TOY_ONLY, install_plugin(tmp_path, "rival", HEADER + source))
    health = server.http.get("/health").json()
    messages = " ".join(problem["message"] for problem in health["problems"])
    assert health["status"] == "degraded"
    assert 'claims GET /health, which "core" already serves' in messages
    assert 'claims the command "serve"' in messages


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("Layout(context=demand.context, gpus=(Share('cuda:7', 1),))", "uses cuda:7, which was not offered"),
        ("Layout(context=1)", "its context of 1 is below"),
        ("Layout(context=demand.context)", "on cpu, which has"),
    ],
)
def test_core_rejects_a_planners_bad_plan(toy, tmp_path, layout, fault):
    source = f"""
@hookimpl
def moorage_plan_memory(demand):
    rosy = Placement(layers=1, gpu_layers=1, context=demand.context, devices=())
    return Plan(layout={layout}, placement=rosy, fits=True)
"""
    install_plugin(toy.folder, "optimist", HEADER + source)
    config = talk.TOY_ONLY + toy.model("giant", bytes=2**60)
    result = run_cli("run", "giant", "hi", home=tmp_path, config=config, env=toy.env)
    assert result.returncode == 1
    assert 'plugin "optimist"' in result.stderr and fault in result.stderr


def test_a_bad_route_command_or_resolver_costs_only_its_plugin(serve, toy):
    source = """
@hookimpl
def moorage_register_routes(): return [Route(path="no-slash", handler=None)]

@hookimpl
def moorage_register_commands():
    return [Command(name="mine", help="", run=None, configure=lambda parser: parser.add_argument("--config"))]

@hookimpl
def moorage_resolve_model(): raise KeyError("oops")
"""
    install_plugin(toy.folder, "unlucky", HEADER + source)
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("toy"), toy.env)
    assert talk.text_of(talk.chat(server, "toy", "still here")) == "still here"
    assert server.http.get("/health").text.count("plugin_failed") == 3

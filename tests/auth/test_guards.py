"""A server that was meant to be guarded is never open, at its start or after a reload."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moorage.core.config.loading import start
from moorage.sdk import ConfigError
from moorage.sdk.testing import install_plugin, run_cli
from tests.auth.test_limits import key
from tests.core import talk

SERVE = ("serve", "--listen", "127.0.0.1:0")
CONTAINER = Path(__file__).parents[2] / "examples/deployments/container.toml"


def read(tmp_path, text, **environment):
    (tmp_path / "moorage.toml").write_text(text)
    startup = start(str(tmp_path / "moorage.toml"), environment)
    startup.require()
    return startup.config


def test_a_variable_in_a_key_is_expanded(serve):
    keys = 'api_keys = [{ key = "${CI_KEY}", name = "ci" }]'
    server = serve(talk.LEAN + keys + talk.TOY_ONLY, {"CI_KEY": "s3cret"})
    statuses = [
        server.http.get("/api/tags", headers=key(each)).status_code for each in ("${CI_KEY}", "s3cret")
    ]
    assert statuses == [401, 200]


def test_every_value_but_a_template_is_expanded_once(tmp_path):
    table = """[models.m]
context = "${SIZE}k"
template = "${SIZE} {{ .Prompt }}"
options.stop = ["$${SIZE}", "${NESTED}", "$5"]"""
    model = read(tmp_path, table, SIZE="8", NESTED="${SIZE}").models["m"]
    assert (model.context, model.template) == (8192, "${SIZE} {{ .Prompt }}")
    assert model.options.stop == ("${SIZE}", "${SIZE}", "$5")


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ("${UNSET}", "line 2: server.api_keys\\[0\\]: the environment variable UNSET is not set"),
        *((each, "the environment variable EMPTY is empty") for each in ("${EMPTY}", "sk-${EMPTY}")),
        *(
            (each, "the name of a variable")
            for each in ("$ci_key", "sk-$CI_KEY", "sk$CI_KEY", "{env:CI_KEY}")
        ),
        ("${UNSET:-}", "with nothing else in the braces"),
        ("${env.KEY}", "with nothing else in the braces"),
        *((each, "the name of a variable") for each in ("$CI_KEY", "%CI_KEY%", "{{CI_KEY}}", "$${CI_KEY}")),
    ],
)
def test_a_key_that_only_names_a_variable_stops_the_start(tmp_path, value, fault):
    with pytest.raises(ConfigError, match=fault):
        read(tmp_path, f"[server]\napi_keys = ['{value}']", EMPTY="")


def test_a_random_key_may_have_a_dollar_sign(tmp_path):
    assert read(tmp_path, "[server]\napi_keys = ['q7$Lw2x9']").server.api_keys == ("q7$Lw2x9",)


@pytest.mark.parametrize("command", [SERVE, ("config", "check")])
@pytest.mark.parametrize(("value", "fault"), [("${CI_KEY:-x}", "in the braces"), ("${CI_KEY}", "is not set")])
def test_a_bad_variable_is_explained_on_the_command_line(tmp_path, command, value, fault):
    run = run_cli(*command, home=tmp_path, config=f"[server]\napi_keys = ['{value}']")
    assert run.returncode == 1 and fault in run.stderr and "Traceback" not in run.stderr


def test_a_command_needs_only_the_variables_of_the_settings_that_it_uses(serve, toy, tmp_path):
    keys = "api_keys = ['${CI_KEY}', { key = 'b-${CI_KEY}' }]"
    far = "\n[models.far]\nurl = 'http://127.0.0.1:9'\nupstream_key = '${FAR_KEY}'"
    config = talk.LEAN + keys + talk.TOY_ONLY + toy.model("m") + far
    server = serve(config, toy.env | {"CI_KEY": "s3cret", "FAR_KEY": "far"})

    def run(*command, more="", **env):
        return run_cli(*command, home=tmp_path / "client", config=config + more, env=toy.env | env)

    client = {"MOORAGE_API_KEY": "s3cret", "MOORAGE_HOST": server.url.removeprefix("http://")}
    assert [run(command, **client).returncode for command in ("ps", "list")] == [0, 0]
    assert run("run", "m", "hello").stdout.strip() == "hello"
    assert "FAR_KEY is not set" in run("run", "far", "hello").stderr
    assert "SIZE is not set" in run("run", "m", "hello", more="\n[limits]\nbody = '${SIZE}'").stderr


def test_a_reload_needs_every_variable(serve):
    server = serve(talk.LEAN + "api_keys = ['admin']" + talk.TOY_ONLY)
    server.config_path.write_text(talk.LEAN + "api_keys = ['admin', '${CI_KEY}']" + talk.TOY_ONLY)
    server.process.send_signal(signal.SIGHUP)
    assert "CI_KEY is not set" in server.wait_for("reload_failed")["error"]


def test_a_variable_that_reached_the_server_unexpanded_is_no_key(tmp_path):
    (tmp_path / "keys").write_text("${CI_KEY} ci")
    in_file = run_cli(*SERVE, home=tmp_path, config="[server]\napi_keys_file = 'keys'")
    in_variable = run_cli(*SERVE, home=tmp_path, env={"MOORAGE_API_KEYS": "${CI_KEY}"})
    assert all(
        run.returncode == 1 and "the name of a variable" in run.stderr for run in (in_file, in_variable)
    )


def test_an_emptied_config_does_not_open_the_server(serve):
    server = serve(talk.LEAN + "api_keys = ['admin']" + talk.TOY_ONLY)
    server.config_path.write_text("")
    server.process.send_signal(signal.SIGHUP)
    assert "would open the server" in server.wait_for("reload_failed")["error"]
    assert [server.http.get("/api/tags", headers=each).status_code for each in ({}, key("admin"))] == [
        401,
        200,
    ]


@pytest.mark.parametrize("source", ["from gone import *", "def moorage_authenticat(): ..."])
def test_a_plugin_that_does_not_load_stops_the_start_and_no_other_command(tmp_path, source):
    env = install_plugin(tmp_path, "sso", source)
    run = run_cli(*SERVE, home=tmp_path, env=env)
    assert run.returncode == 1 and '"sso" was not loaded' in run.stderr and "may guard" in run.stderr
    listed = run_cli("list", home=tmp_path, env=env)
    assert listed.returncode == 0 and '"sso" was not loaded' in listed.stderr


def test_a_guard_whose_source_is_gone_stops_the_start_until_it_is_disabled(serve, tmp_path):
    env = install_plugin(tmp_path, "sso", "")
    (tmp_path / "sso_plugin.py").unlink()
    assert "may guard" in run_cli(*SERVE, home=tmp_path, env=env).stderr
    assert serve(talk.LEAN + "[plugins]\ndisable = ['sso']", env).http.get("/api/tags").status_code == 200


def test_the_containers_config_needs_a_key(serve, tmp_path):
    for command in (SERVE, ["config", "check"]):
        run = run_cli(*command, home=tmp_path, config=CONTAINER)
        assert run.returncode == 1 and "MOORAGE_API_KEYS" in run.stdout + run.stderr
    assert serve(CONTAINER.read_text(), {"MOORAGE_API_KEYS": "k"}).http.get("/api/tags").status_code == 401


@pytest.mark.parametrize(
    ("after", "status"),
    [
        ("", 401),
        ("{ key = 'new', name = 'ci' }", 401),
        ("{ key = 'ci', name = 'ci', models = 'other' }", 403),
    ],
    ids=["revoked", "rotated", "narrowed"],
)
def test_the_waiting_requests_of_a_key_that_loses_its_right_are_refused(serve, toy, after, status):
    def config(keys):
        return f"{talk.LEAN}api_keys = ['admin', {keys}]{talk.TOY_ONLY}{toy.model('m', 'parallel = 1')}"

    def ask(name):
        return server.http.post("/api/chat", json=talk.body("m", "hi"), headers=key(name)).status_code

    toy_config = config("{ key = 'ci', name = 'ci' }")
    changed = toy_config.replace("{ key = 'ci', name = 'ci' }", after)
    server = serve(toy_config, toy.env)
    with ThreadPoolExecutor() as pool, talk.streaming(server, "m", "endless", headers=key("admin")) as events:
        talk.until(events, "text")
        queued, others = [pool.submit(ask, "ci") for _ in range(4)], pool.submit(ask, "admin")
        talk.wait_for_requests(server, 6, key("admin"))
        server.config_path.write_text(changed)
        server.process.send_signal(signal.SIGHUP)
        assert [each.result() for each in queued] == [status] * 4 and not others.done()
    assert others.result() == 200

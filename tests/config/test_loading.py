import codecs
import math
import sys
from pathlib import Path

import pytest

from moorage.core.config.loading import reload, start
from moorage.sdk import GIB, MIB, ApiKey, ConfigError, Options

FILE = """\
# Café
[server]
listen = "0.0.0.0:8080"
api_keys = ["plain", { key = "secret", name = "zoë", admin = true }]

[defaults]
context = "32k"
options = { temperature = 0.2, top_k = 20 }

[models.coder]
source = "qwen3:8b"
reserve = "512 MiB"
keep_alive = "1h30m"
options.top_k = 5
template = '''
two
lines'''

[models.small]
context = 2048
keep_alive = "forever"
"""


def test_units_are_resolved_and_defaults_lie_under_each_model(read):
    config = read(FILE).config
    coder, small = config.models["coder"], config.models["small"]
    assert (coder.context, coder.reserve, coder.keep_alive) == (32768, 512 * MIB, 5400)
    assert (small.context, small.reserve, small.keep_alive) == (2048, GIB, math.inf)
    assert coder.options == Options(temperature=0.2, top_k=5)
    assert coder.template == "two\nlines"
    assert config.server.api_keys == ("plain", ApiKey(key="secret", name="zoë", admin=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(FILE.replace("\n", newline).encode(encoding)).config == read(FILE).config


@pytest.mark.parametrize(
    "content",
    [
        "\n\n# настройки".encode("cp1251"),
        "# é\n\n# ".encode() + b"\xe9",
        codecs.BOM_UTF16_LE + "\n\n#".encode("utf-16-le") + b"\x00\xd8",
    ],
)
def test_an_encoding_that_cannot_be_told_is_refused_with_its_line(refusal, content):
    assert refusal(content).startswith("moorage.toml: Line 3 is not UTF-")


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ('kv_cache = "Q8_0"', "kv_cache", "q8_0"),
        ('parallel = "8"', "parallel", 8),
        ('vision = "False"', "vision", False),
        ('devices = "cuda:1"', "devices", ("cuda:1",)),
        ("keep_alive = -1", "keep_alive", math.inf),
        ("context = 8192.0", "context", 8192),
        ("options.logit_bias = { 15 = -2 }", "options", Options(logit_bias={15: -2})),
    ],
)
def test_a_value_whose_meaning_is_plain_is_taken(read, line, key, value):
    assert getattr(read(f"[models.m]\n{line}").config.models["m"], key) == value


def test_every_fault_is_listed_with_its_line(refusal):
    text = FILE.replace("listen", "lisen").replace("2048", '"big"').replace("admin", "admn")
    assert refusal(text).splitlines() == [
        'moorage.toml, line 3: unknown key "lisen" in [server]. Did you mean "listen"?',
        'moorage.toml, line 4: unknown key "admn" in [server.api_keys[1]]. Did you mean "admin"?',
        'moorage.toml, line 20: models.small.context: "big" is not a count. Write it like 32768 or "32k".',
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[model.a]", 'unknown key "model" at the top of the file. Did you mean "models"?'),
        ("[models.a]\nnum_ctx = 1", 'Did you mean "context"?'),
        ("[models.a]\ntemperature = 1", "It belongs in a model's options"),
        ("[server]\nplacement = 'gpu'", "It belongs in [defaults] or [models.NAME]."),
        ("[models.qwen2.5]\ncontext = 1", 'needs quotes: [models."qwen2.5"]'),
        ("[models.a]\noptions = { temprature = 1 }", 'in [models.a.options]. Did you mean "temperature"?'),
        ("[limits]\nslow_client = 0", "It must be a number, at least 0.1."),
        ("[models.a]\nparallel = 0", "0 will not do. It must be a whole number, at least 1 and at most 64."),
        ("[models.a]\nparallel = true", "true will not do"),
        ("[models.a]\noptions.top_p = nan", "nan will not do"),
        ("[models.a]\nplacement = 'cuda'", 'It must be one of "auto", "cpu", "gpu".'),
        ("[models.a]\nsource = ''", "models.a.source: it is empty."),
        ('[models.a]\nsource = "C:\\temp\\new"', "single quotes"),
        ("[models]\na = 'file'", 'models.a: "file" will not do. It must be a table.'),
        ("[[models]]\nsource = 'a'", "models: a list will not do. It must be a table."),
        ("[server]\nlisten = 'localhost:99999'", 'server.listen: "localhost:99999" is not an address.'),
        ("[[server.api_keys]]\nname = 'a'", 'server.api_keys[0] has no "key".'),
        ("[server]\napi_keys = ['']", "server.api_keys[0] could never be sent"),
        ("[server]\ntls_key = 'k'", "TLS needs both"),
        ("[backends]\nprobe_timeout = 0", "at least 0.1"),
        ("[defaults]\nsource = 'a'", 'every model cannot have the same "source"'),
        ("[defaults]\nplacement = 'gpu'\n[models.a]\ngpu_layers = 0", '"gpu_layers" contradicts placement'),
        ("[models.a]\nplacement = 'cpu'\ndevices = ['cuda:0']", '"devices" contradicts placement'),
        ("[models.a]\n[models.b]\naliases = ['A:latest']", 'already stands for the model "a"'),
        ("server.max_loaded_models = 1\nmodels = { a.preload = true, b.preload = true }", "2 models have"),
        ("[plugins]\ndisable = ['plannr']", 'no plugin named "plannr" is installed. Did you mean "planner"?'),
        ("[plugins]\ndisabled = []", 'Did you mean "disable"?'),
        ("[plugins.planner]\nspeed = 1", "That table takes no keys."),
        ("[models.a]\ncontext = 32k", "Put text in quotes"),
        ("[models.a]\nvision = False", "in lower case"),
        ("[models.a]\nsource = “a”", "straight quotes"),
        ('[models.a]\nsource = "C:\\models"', "single quotes"),
        ("[models.qwen3:8b]", "Put the name in quotes"),
        ("server:\n  listen: a", "the file is TOML"),
        ("```toml\n[server]\n```", "Markdown fences"),
        ("[server]\n[server]", "once"),
        ("[server]\nhosts = [", "quotes and brackets"),
    ],
)
def test_a_mistake_gets_its_line_and_a_remedy(refusal, text, expected):
    message = refusal(text)
    assert message.startswith("moorage.toml, line ")
    assert expected in message


@pytest.mark.parametrize("line", ["api_keys = [hunter2", "api_keys = [20002]", "api_keys = ['hunter2 2']"])
def test_errors_never_quote_a_key(refusal, line):
    message = refusal(f"[server]\n{line}")
    assert "hunter2" not in message
    assert "20002" not in message


@pytest.mark.parametrize("text", ["a = " + "[" * 5000, "a = " + "9" * 5000, "#" * 2**21], ids=len)
def test_an_absurd_file_is_refused(refusal, text):
    assert " too " in refusal(text)


def test_paths_start_at_the_file_and_names_stay_names(read, tmp_path):
    (tmp_path / "here.gguf").touch()
    (tmp_path / "folder").mkdir()
    sources = ["here.gguf", "./gone.gguf", "~/m.gguf", "folder", "hf.co/owner/repo:Q4_K_M"]
    models = "".join(f"[models.m{i}]\nsource = '{source}'\n" for i, source in enumerate(sources))
    config = read(f"[backends]\npaths = ['builds']\n{models}").config
    assert config.backends.paths == (str(tmp_path / "builds"),)
    assert [model.source for model in config.models.values()] == [
        str(tmp_path / "here.gguf"),
        str(tmp_path / "gone.gguf"),
        str(Path.home() / "m.gguf"),
        *sources[3:],
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CONFIG_HOME moves the user's folder on Linux")
def test_the_file_is_the_one_named_else_the_variable_else_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert start(None, {}).config.path is None
    (tmp_path / "moorage").mkdir()
    own, named, variable = (tmp_path / "moorage" / f"{name}.toml" for name in ("moorage", "a", "b"))
    for file in (own, named, variable):
        file.touch()
    assert start(None, {}).config.path == str(own)
    assert start(None, {"MOORAGE_CONFIG": str(variable)}).config.path == str(variable)
    assert start(str(named), {"MOORAGE_CONFIG": str(variable)}).config.path == str(named)


def test_preloaded_tables_that_share_a_load_count_once_towards_the_limit(read):
    tables = "server.max_loaded_models = 1\ndefaults.preload = true\n[models.a]\n[models.b]\nsource = 'a'\n"
    assert len(read(f"{tables}options.temperature = 0").config.models) == 2
    with pytest.raises(ConfigError, match="2 models have"):
        read(f"{tables}context = 512")


def test_a_table_cannot_be_used_while_its_source_lacks_a_variable(read):
    startup = read("[models]\na.source = '${ABSENT}'\nb.source = 'a'\nc.source = 'd'")
    startup.require(lambda key: key[:2] == ("models", "c"))
    with pytest.raises(ConfigError, match="ABSENT is not set"):
        startup.require(lambda key: key[:2] == ("models", "b"))


def test_a_named_file_must_exist(path):
    with pytest.raises(ConfigError, match="cannot be read: No such file"):
        start(str(path), {})


def test_a_reload_reads_the_file_again_with_the_same_plugins_and_variables(read, path):
    first = read("[defaults]\nparallel = 1", MOORAGE_HOST=":9")
    path.write_text("[defaults]\nparallel = 2")
    second = reload(first)
    assert (second.config.defaults.parallel, second.config.server.listen) == (2, ":9")
    assert second.plugins is first.plugins
    assert second.problems == ()


def test_a_reload_says_that_it_cannot_disable_a_plugin(read, path):
    first = read()
    path.write_text("[plugins]\ndisable = ['planner']")
    second = reload(first)
    assert second.config.disabled_plugins == ()
    assert [problem.code for problem in second.problems] == ["restart_needed"]

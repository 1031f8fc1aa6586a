"""A config that is spread over several files."""

import os
import signal

import pytest

from moorage.core.config.loading import reload
from moorage.sdk import ConfigError
from tests.auth.test_limits import key
from tests.core import talk


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


@pytest.fixture
def faults(refusal, tmp_path):
    return lambda text, **variables: refusal(text, **variables).replace(f"{tmp_path}{os.sep}", "")


def test_a_file_overrides_those_that_it_includes_and_a_later_one_an_earlier(read, write):
    write("a.toml", "[models.m]\ncontext = 1\nparallel = 1\nthreads = 1\ndevices = ['a']\noptions.seed = 1")
    write("b.toml", "[models.m]\ncontext = 2\nparallel = 2\ndevices = ['b']\noptions.top_k = 2")
    model = read("include = ['a.toml', 'b.toml']\n[models.m]\ncontext = 3").config.models["m"]
    assert (model.context, model.parallel, model.threads, model.devices) == (3, 2, 1, ("b",))
    assert (model.options.seed, model.options.top_k) == (1, 2)


def test_keys_and_required_plugins_add_up_and_a_shared_file_counts_once(read, write):
    write("base.toml", "server.api_keys = 'base'\nplugins.require = ['auth']")
    write("a.toml", "include = 'base.toml'\nserver.api_keys = [{ key = 'a', name = 'a' }]")
    config = read("include = ['a.toml', './base.toml']\nserver.api_keys = []\nplugins.require = []").config
    assert [getattr(each, "key", each) for each in config.server.api_keys] == ["base", "a"]
    assert config.required_plugins == ("auth",)


def test_a_relative_path_starts_at_the_file_that_has_it(read, write, tmp_path):
    write("hosts/big.toml", "include = ['more.toml']\nmodels.m.source = './m.gguf'")
    write("hosts/more.toml", "plugins.library.store = 'store'")
    config = read("include = ['hosts/${HOST}.toml']\nmodels.m.projector = 'p.gguf'", HOST="big").config
    model, store = config.models["m"], config.plugins["library"]["store"]
    assert [model.source, model.projector, store] == [
        str(tmp_path / name) for name in ("hosts/m.gguf", "p.gguf", "hosts/store")
    ]


def test_each_fault_names_its_own_file_and_line(faults, write):
    write("a.toml", "[server]\napi_keys = ['a']\n\n[models.m]\ncontext = 'big'")
    text = "include = ['a.toml']\n[models.m]\nctx = 1\n[server]\napi_keys = [\n  { key = 'b', nam = 'b' },\n]"
    places = sorted(line.split(": ")[0] for line in faults(text).splitlines())
    assert places == ["a.toml, line 5", "moorage.toml, line 3", "moorage.toml, line 6"]


@pytest.mark.parametrize(
    ("included", "fault"),
    [
        ("\ninclude = ['gone.toml']", "a.toml, line 2: the included file gone.toml cannot be read: No such"),
        ("include = 'a.toml'", "a.toml, line 1: a file includes itself: moorage.toml includes a.toml inc"),
        ("include = 'moorage.toml'", "itself: moorage.toml includes a.toml includes moorage.toml."),
        ("include = [1]", "a.toml, line 1: include[0]: 1 will not do."),
        ("include = '${NONE}.toml'", "a.toml, line 1: include: the environment variable NONE is not set."),
        ("[server]\ninclude = 'b.toml'", "It belongs at the top of the file"),
        ("\n[server", "a.toml, line 2: this is not valid TOML"),
        ("server = 1", "a.toml, line 1: server: 1 will not do."),
        ("\nserver.api_keys = ['$CI_KEY']", "a.toml, line 2: a key holds the name of a variable"),
    ],
)
def test_a_bad_included_file_is_refused(faults, write, included, fault):
    write("a.toml", included)
    assert fault in faults("include = ['a.toml']")


def test_a_reload_reads_the_included_files_again(read, write):
    write("a.toml", "defaults.parallel = 1")
    first = read("include = ['a.toml']")
    write("a.toml", "defaults.parallel = 2")
    assert reload(first).config.defaults.parallel == 2
    write("a.toml", "server.api_keys = ['${NONE}']")
    with pytest.raises(ConfigError, match=r"a\.toml, line 1: .* NONE is not set"):
        reload(first)


def test_an_emptied_or_deleted_file_of_keys_does_not_open_the_server(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text("server.api_keys = ['admin']")
    server = serve(f"include = ['{keys}']\n{talk.LEAN}{talk.TOY_ONLY}")
    changes = {"would open the server": lambda: keys.write_text(""), "cannot be read": keys.unlink}
    for count, (fault, change) in enumerate(changes.items(), 1):
        change()
        server.process.send_signal(signal.SIGHUP)
        assert fault in server.wait_for("reload_failed", count)["error"]
        statuses = [server.http.get("/api/tags", headers=each).status_code for each in ({}, key("admin"))]
        assert statuses == [401, 200]

"""Ollama's variables, read through the real config loader."""

import math

import pytest

from moorage.core.config.loading import start
from moorage.sdk import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(config="", **variables):
        (tmp_path / "moorage.toml").write_text(config)
        return start(str(tmp_path / "moorage.toml"), {"MOORAGE_HOME": str(tmp_path), **variables})

    return read


def test_the_variables_set_their_keys(read):
    startup = read(
        OLLAMA_KEEP_ALIVE="-1",
        OLLAMA_CONTEXT_LENGTH="32768",
        OLLAMA_NUM_PARALLEL=' "2" ',
        OLLAMA_KV_CACHE_TYPE="Q8_0",
        OLLAMA_MAX_LOADED_MODELS="3",
        OLLAMA_MAX_QUEUE="9",
        OLLAMA_ORIGINS="app://*, https://chat.example",
        OLLAMA_FLASH_ATTENTION="1",
        OLLAMA_DEBUG="2",
        OLLAMA_MODELS="elsewhere",
    )
    server, defaults = startup.config.server, startup.config.defaults
    assert not startup.problems
    assert (server.default_keep_alive, server.default_context) == (math.inf, 32768)
    assert (server.max_loaded_models, server.max_queue, server.log_level) == (3, 9, "debug")
    assert server.origins == ("app://*", "https://chat.example")
    assert (defaults.parallel, defaults.kv_cache, defaults.flash_attention) == (2, "q8_0", True)
    assert (defaults.context, defaults.keep_alive) == (None, None), "a variable pins nothing"


@pytest.mark.parametrize(
    ("given", "listen"),
    [
        ("0.0.0.0", "0.0.0.0:11434"),
        (":8080", "0.0.0.0:8080"),
        ("localhost:8080", "localhost:8080"),
        ("http://127.0.0.1:8080/", "127.0.0.1:8080"),
        ("http://127.0.0.1", "127.0.0.1:80"),
        ("https://proxy.example/llm/", "https://proxy.example:443/llm"),
        ("proxy.example/a/b", "http://proxy.example:11434/a/b"),
        ("::1", "[::1]:11434"),
        ("[::]", "[::]:11434"),
        ("[::1]:8080", "[::1]:8080"),
    ],
)
def test_the_host_in_each_spelling(read, given, listen):
    assert read(OLLAMA_HOST=given).config.server.listen == listen


def test_the_config_file_wins(read):
    assert read("[defaults]\nparallel = 8", OLLAMA_NUM_PARALLEL="2").config.defaults.parallel == 8


def test_zero_and_empty_leave_the_default(read):
    startup = read(OLLAMA_MAX_LOADED_MODELS="0", OLLAMA_CONTEXT_LENGTH="", OLLAMA_DEBUG="false")
    assert (startup.config.server, startup.problems) == (read().config.server, ())


@pytest.mark.parametrize(
    ("variable", "code"),
    [("OLLAMA_NUM_PARALLEL", "bad_setting"), ("OLLAMA_NUM_GPU", "unknown_setting")],
)
def test_a_variable_that_has_no_effect_is_reported(read, variable, code):
    (problem,) = read(**{variable: "many"}).problems
    assert problem.code == code
    assert variable in problem.message


def test_the_variables_for_gpus_and_loads(read):
    startup = read(
        OLLAMA_GPU_OVERHEAD="1000",
        OLLAMA_LOAD_TIMEOUT="10m",
        OLLAMA_LLM_LIBRARY="cuda_v12",
        OLLAMA_SCHED_SPREAD="1",
    )
    defaults = startup.config.defaults
    assert not startup.problems
    assert (defaults.reserve, defaults.backend, defaults.spread) == (2**30 + 1000, "cuda", True)
    assert startup.config.server.stall_timeout == 600
    for endless in ("0", "0s", "-1"):
        assert read(OLLAMA_LOAD_TIMEOUT=endless).config.server.stall_timeout == math.inf


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("OLLAMA_KEEPALIVE", "Did you mean OLLAMA_KEEP_ALIVE?"),
        ("OLLAMA_TMPDIR", "Unset it, or use the config file."),
        ("OLLAMA_REMOTES", "To serve a model from another machine, set `url` in its table."),
    ],
)
def test_only_a_near_miss_gets_a_guess(read, variable, remedy):
    assert [problem.remedy for problem in read(**{variable: "1"}).problems] == [remedy]


@pytest.mark.parametrize(
    ("key", "remedy"), [("mlock", 'Did you mean "load_mode"?'), ("numa", "The keys there are")]
)
def test_a_config_key_gets_no_wild_guess(read, key, remedy):
    with pytest.raises(ConfigError, match=remedy):
        read(f"[defaults]\n{key} = true")

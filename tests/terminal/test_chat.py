"""`moorage run` in a real pseudo-terminal, beside `ollama run`."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest
from PIL import Image

from moorage.sdk.testing import LiveServer
from tests.core import talk
from tests.terminal.screen import CTRL_C, CTRL_D, CTRL_G, UP, Terminal, pasted

NOWHERE = "127.0.0.1:1"
KEYSTROKES = [
    "hello",
    UP + " again",
    "/clear",
    "/set parameter temperature 0",
    "/set parameter stop END ;",
    "/set system Be brief.",
    pasted("one\ntwo\nthree"),
    "/show system",
    "/load witness",
    "anew",
    '/set system """\rBe\rkind."""',
    "/clear",
    '"""two\rlines"""',
    "/clear",
    "typo\x15world\x01hello \x05 wide\x17!",
    "/clear",
    "/set format json",
    "/set nothink",
    "What is in ./pic.png?",
    "/clear",
    "/set noformat",
    "/set think low",
    r"./my\ pic.png and './pic.png' differ",
    "/clear",
    "think",
    "/set nowordwrap",
    "/set quiet",
]


def test_the_same_keystrokes_give_the_same_screen_as_ollama(server, chat, tools, tmp_path):
    for name in ("pic.png", "my pic.png"):
        Image.effect_noise((32, 32), 50).save(tmp_path / name)
    env = {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)}
    theirs = Terminal([tools("ollama"), "run", "witness"], env, tmp_path, columns=200)
    theirs.ready()  # it asks where the cursor is, and would take a late answer for keystrokes
    with theirs, chat(server.url, "witness", columns=200) as ours:
        for keys in KEYSTROKES:
            assert ours.reply(keys) == [line.replace("'./", "'") for line in theirs.reply(keys)], keys
        assert (ours.leave(CTRL_D), theirs.leave(CTRL_D)) == (0, 0)
    screen = "\n".join(ours.lines)
    assert r"user='one\ntwo\nthree' temperature=0.0 stop=('END', ';')" in screen
    assert "user+image='What is in ?'" in screen and "user+image+image=" in screen


def test_mistakes_are_named_and_never_sent(server, chat):
    with chat(server.url, "blind") as terminal:
        for keys, said in {
            "/sett x": "Unknown command '/sett'",
            "/set colour": "Unknown command '/set colour'",
            "/show all": "Unknown command '/show all'",
            "/set parameter temprature 0": "Did you mean temperature?",
            "/set parameter top_k many": "'many' is not valid",
            "/set format yaml": "is not a format",
            "/save no spaces": "Usage:",
            "/save ::": "not a valid model name",
            "/?": "/clear",
            "/list bl": "blind",
            "/show info": "context length",
        }.items():
            assert said in " ".join(terminal.reply(keys))
        for refusal in ("n\r", CTRL_C):
            terminal.child.send("/load witnes\r")
            terminal.wait(lambda lines: lines[-1].endswith("[y/N]"))
            flags = Path(f"/proc/{terminal.child.pid}/fdinfo/0").read_text().split()[3]
            assert not int(flags, 8) & os.O_NONBLOCK, "the question would not wait for its answer"
            terminal.child.send(refusal)
            terminal.ready()
        assert terminal.reply(pasted("/* code */\nint x;")) == [r"user='/* code */\nint x;'"]
        assert terminal.leave("/bye\r") == 0


def test_ctrl_c_stops_only_the_reply(server, chat):
    with chat(server.url, "witness") as terminal:
        terminal.ready()
        terminal.child.send("endless\r")
        terminal.wait(lambda lines: "on on" in lines[-1])
        terminal.child.send(CTRL_C)
        assert terminal.reply("next") == ["user='endless' user='next'"]
        assert talk.status(server)["requests"] == []
        assert "/bye" in terminal.reply("", end=CTRL_C)[0]


def test_without_a_server_ctrl_c_stops_the_reply_too(chat, witness):
    with chat(NOWHERE, "witness", env=witness, config=talk.LEAN + talk.TOY_ONLY) as terminal:
        terminal.ready()
        terminal.child.send("endless\r")
        terminal.wait(lambda lines: "on on" in lines[-1])
        terminal.child.send(CTRL_C)
        assert terminal.reply("next") == ["user='endless' user='next'"]


def test_history_lasts_and_is_private(server, chat, tmp_path):
    editor = tmp_path / "editor.py"
    editor.write_text("import sys; open(sys.argv[1], 'a').write(' edited')")
    with chat(server.url, "witness") as terminal:
        for keys in ("say kept", "/set nohistory", "say secret"):
            terminal.enter(keys)
    with chat(server.url, "witness", env={"OLLAMA_EDITOR": f"{sys.executable} {editor}"}) as terminal:
        terminal.settle()
        terminal.child.send(UP + UP)
        terminal.wait(lambda lines: lines[-1] == ">>> say kept")
        terminal.child.send(CTRL_G)
        terminal.wait(lambda lines: lines[-1] == ">>> say kept edited")
    assert "secret" not in (tmp_path / "history").read_text()
    assert stat.S_IMODE((tmp_path / "history").stat().st_mode) == 0o600


def test_words_wrap_and_a_model_cannot_drive_the_terminal(server, chat):
    words, stale = " ".join(["harbour"] * 11), {"COLUMNS": "20"}
    with chat(server.url, "witness", f"say {words}\n\x1b[2Jend", columns=40, env=stale) as terminal:
        terminal.wait(lambda lines: any("ran elsewhere" in line for line in lines))
    assert terminal.lines[:4] == [" ".join(["harbour"] * 5)] * 2 + ["harbour", "\ufffd[2Jend"]


def test_a_chat_outlives_its_server(chat, witness, tmp_path):
    first = LiveServer(talk.LEAN + talk.TOY_ONLY, tmp_path / "server", witness)
    with first, chat(first.url, "witness") as terminal:
        terminal.enter("one")
        first.stop()
        assert "has stopped answering" in " ".join(terminal.reply("two"))
        env = witness | {"MOORAGE_HOME": str(first.home), "MOORAGE_CONFIG": str(first.config_path)}
        with Terminal(
            [sys.executable, "-m", "moorage.core.cli", "serve", "--listen", first.url], env
        ) as second:
            second.wait(lambda lines: any("listening" in line for line in lines))
            assert terminal.reply(UP) == ["user='one' user='two'"]


@pytest.mark.parametrize("served", [True, False])
def test_a_saved_chat_comes_back_whole(chat, serve, chat_model, served):
    config = f'{talk.LEAN}[defaults]\nthreads = 1\ncontext = 256\n[models.smol]\nsource = "{chat_model}"\n'
    address = serve(config).url if served else NOWHERE
    with chat(address, "smol", "--system", "Be brief.", config=config) as terminal:
        terminal.enter("/set parameter num_predict 2")
        answer = terminal.reply('Say """hi"""')
        assert terminal.reply("/save kept") == ["Created new model 'kept'"]
        terminal.enter("/clear")
        shown = terminal.enter("/load kept")
        assert '>>> Say """hi"""' in shown and answer[0] in shown
        modelfile = "\n".join(terminal.reply("/show modelfile"))
        assert 'SYSTEM "Be brief."' in modelfile and "PARAMETER num_predict 2" in modelfile


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--think", "hi"], "user='hi'"),
        (["--think=false", "--format", "json", "hi", "there"], "user='hi there' nothink json"),
        (["hi", "--think=high", "--format", '{"type": "object"}'], "user='hi' effort=high json"),
    ],
)
def test_flags_go_before_or_after_the_prompt(server, args, said):
    assert server.cli("run", "witness", *args).stdout == f"{said}\n"


def test_an_empty_prompt_only_loads_the_model(server):
    server.http.post("/moorage/unload", json={"model": "blind"})
    loading = server.cli("run", "blind", "")
    assert (loading.returncode, loading.stdout) == (0, "") and "blind" in talk.loaded(server)


def test_thinking_and_timings_stay_out_of_a_pipe(server):
    shown = server.cli("run", "witness", "think", "--verbose", "--keepalive", "-1")
    assert shown.stdout == "user='think'\n"
    assert "Thinking...\nLet me see.\n...done thinking." in shown.stderr
    assert "prompt eval rate:     100.00 tokens/s" in shown.stderr
    assert talk.loaded(server)["witness"]["expires_at"] is None
    assert "Let me see" not in server.cli("run", "witness", "think", "--hidethinking").stderr


def test_an_image_that_is_not_sent_is_named(server, tmp_path):
    (tmp_path / "a.png").write_bytes(b"picture")
    assert "cannot see images" in server.cli("run", "blind", f"See {tmp_path}/a.png").stderr
    absent = server.cli("run", "witness", "See ./absent.png", stdin=f"{tmp_path}/a.png")
    assert "There is no file ./absent.png" in absent.stderr
    assert "+image" not in absent.stdout, "piped text names no file"


def test_an_embedding_model_prints_its_vector(serve, embedding_model):
    server = serve(f'{talk.LEAN}[models.minilm]\nsource = "{embedding_model}"\nthreads = 1\n')
    expected = server.http.post("/api/embed", json={"model": "minilm", "input": "a boat", "dimensions": 8})
    printed = server.cli("run", "minilm", "--dimensions", "8", "a boat").stdout
    assert json.loads(printed) == pytest.approx(expected.json()["embeddings"][0], abs=1e-6)
    assert server.cli("run", "minilm", "--truncate=false", stdin="boat " * 600).returncode == 1
    listing = server.cli("ps").stdout
    assert "minilm" in listing and "No GPU" not in listing

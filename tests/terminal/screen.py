"""A program in a real pseudo-terminal, and the screen that a person would see."""

import os
import sys
import time

import pexpect
import pyte

MOORAGE = (sys.executable, "-m", "moorage.core.cli")
ENTER, UP, CTRL_C, CTRL_D, CTRL_G = "\r", "\x1b[A", "\x03", "\x04", "\x07"
PROMPT = ">>> Send a message (/? for help)"


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal:
    def __init__(self, command, env, cwd=None, columns=160):
        own = {
            name: value for name, value in os.environ.items() if not name.startswith(("MOORAGE_", "OLLAMA_"))
        }
        program, *args = map(str, command)
        self.child = pexpect.spawn(
            program, args, env=own | {"TERM": "xterm-256color"} | env, cwd=cwd, dimensions=(300, columns)
        )
        self.child.delaybeforesend = None
        self.screen = pyte.Screen(columns, 300)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    @property
    def lines(self):
        rows = (self.screen.buffer[y] for y in range(self.screen.cursor.y + 1))
        return ["".join(row[x].data for x in range(self.screen.columns)).rstrip() for row in rows]

    def wait(self, seen):
        deadline = time.monotonic() + 60
        while not seen(self.lines):
            assert time.monotonic() < deadline, "\n".join(self.lines)
            try:
                self._stream.feed(self.child.read_nonblocking(65536, timeout=1))
            except pexpect.TIMEOUT:
                pass
            except pexpect.EOF:
                raise AssertionError("It exited:\n" + "\n".join(self.lines)) from None

    def ready(self):
        self.wait(lambda lines: lines[-1] == PROMPT)

    def settle(self):
        """History is read just after the prompt is drawn. A key that has been answered shows that it was."""
        self.ready()
        self.child.send("x")
        self.wait(lambda lines: lines[-1] == ">>> x")
        self.child.send("\x7f")
        self.ready()

    def enter(self, keys, end=ENTER):
        """Type, and give what was printed from that line up to the next prompt."""
        (self.settle if UP in keys else self.ready)()
        start = len(self.lines) - 1
        self.child.send(keys + end)
        self.wait(lambda lines: len(lines) > start + 1 and lines[-1] == PROMPT)
        return self.lines[start:-1]

    def reply(self, keys, end=ENTER):
        """The same, without what was typed, blank lines, or the note of where it ran."""
        return [
            line for line in self.enter(keys, end) if line and not line.startswith((">>>", "... ", "[ran "))
        ]

    def leave(self, keys):
        self.ready()
        self.child.send(keys)
        self.child.expect(pexpect.EOF, timeout=120)
        self.child.close()
        return self.child.exitstatus

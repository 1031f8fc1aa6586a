"""The chat's commands, for its help and its completion."""

import textwrap

from moorage.sdk import Options

PARTS = ("info", "license", "modelfile", "parameters", "system", "template")
SWITCHES = ("history", "nohistory", "wordwrap", "nowordwrap", "verbose", "quiet", "think", "nothink")
COMMANDS: dict[str, object] = {
    "/set": {"parameter": set(Options.__struct_fields__), "format": {"json"}}
    | dict.fromkeys(("system", "noformat", *SWITCHES)),
    "/show": set(PARTS),
    **dict.fromkeys(("/list", "/load", "/save", "/clear", "/bye", "/exit", "/help", "/?")),
}

PAGES = {
    "": '''\
  /set ...        Change a setting of this chat
  /show ...       Describe the model
  /list           List the models
  /load MODEL     Start anew with another model, or a saved chat
  /save MODEL     Save this chat and its settings as a model
  /clear          Forget the conversation
  /bye            Exit
  /? shortcuts    List the keys

""" opens and closes a message of several lines. A path such as ./photo.png adds that image.
''',
    "set": """\
  /set parameter NAME VALUE     Set an option, such as temperature
  /set system TEXT              Set the system prompt
  /set format json|SCHEMA       Hold replies to JSON; noformat ends that
  /set think [LEVEL]            Have the model think; nothink ends that
  /set verbose                  Show timings; quiet ends that
  /set wordwrap                 Break lines between words; nowordwrap ends that
  /set history                  Keep what is typed for later chats; nohistory ends that
""",
    "parameter": textwrap.fill(
        f"/set parameter NAME VALUE, where NAME is one of: {', '.join(Options.__struct_fields__)}"
    ),
    "show": "".join(f"  /show {part}\n" for part in PARTS),
    "shortcut": """\
  Up, Down, Ctrl-R    Recall or search earlier messages
  Tab                 Complete a command
  Alt-Enter           Begin a new line
  Ctrl-G              Write the message in your editor
  Ctrl-L              Clear the screen
  Ctrl-C              Stop a reply, or drop what is typed
  Ctrl-D              Exit

Emacs keys edit the line, as in a shell.
""",
}

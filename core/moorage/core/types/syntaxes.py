"""Descriptions of how a model writes tool calls and thinking. The chat format does the rest from these.

Each constructor raises `ValueError` for a description that no parser could follow.
"""

from typing import Literal

from msgspec import Struct


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _require_tags(**tags: str) -> None:
    for name, tag in tags.items():
        _require(tag and tag == tag.strip(), f"{name} must be a tag with no white space around it: {tag!r}.")


class JsonEnvelope(Struct, frozen=True, kw_only=True, tag=True):
    """The name and the arguments are in one JSON object: `{"name": "weather", "arguments": {...}}`."""

    name_key: str = "name"
    """If it is empty, the name is the object's only key: `{"weather": {...}}`."""
    arguments_key: str = "arguments"

    def __post_init__(self) -> None:
        _require(self.name_key != self.arguments_key, "name_key and arguments_key are the same.")


class BracketedArguments(Struct, frozen=True, kw_only=True, tag=True):
    """The arguments follow the name, as one value in brackets."""

    notation: Literal["json", "python", "bare_keys"] = "json"
    """`{"city": "Oslo"}`, `(city="Oslo")` or `{city:"Oslo"}`."""
    quote: str = '"'
    """What `bare_keys` has on each side of a string. Inside one that is a whole tag, nothing is escaped."""

    def __post_init__(self) -> None:
        _require_tags(quote=self.quote)
        _require(self.quote == '"' or len(self.quote) > 1, "quote must be a double quote or a whole tag.")


class TaggedArguments(Struct, frozen=True, kw_only=True, tag=True):
    """The arguments follow the name, each as `before_key KEY before_value VALUE after_value`.

    A string has no quotes, and any other value is JSON: `<parameter=city>Oslo</parameter>`.
    """

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""
    """White space on each side of a value that is no part of it."""
    before_json: str = ""
    """Replaces `before_value` for what is not a string, in a syntax that tells the two apart.

    `{type}` in it stands for the value's type, as JSON Schema names it.
    """
    cdata: bool = False
    """Whether a string may be wrapped in `<![CDATA[` and `]]>`."""

    def __post_init__(self) -> None:
        for name in ("before_key", "before_value", "after_value"):
            _require(getattr(self, name).strip(), f"{name} must be more than white space.")
        _require(not self.padding.strip(), "padding must be white space.")


class ElementArguments(Struct, frozen=True, kw_only=True, tag=True):
    """The arguments follow the name, as nested elements: `<city>Oslo</city><days><item>1</item></days>`."""

    prefix: str = ""
    """Comes before every tag."""


class CallSyntax(Struct, frozen=True, kw_only=True, tag=True):
    """Tool calls are written `opening before CALL after (separator before CALL after)... closing`.

    CALL is a `JsonEnvelope`, or else the tool's name, `after_name` and the arguments. A model has this syntax
    if its template writes a call so.
    """

    family: str
    """A name for people to read. No model is matched by it."""
    opening: str = ""
    before: str = ""
    after_name: str = ""
    arguments: JsonEnvelope | BracketedArguments | TaggedArguments | ElementArguments = JsonEnvelope()
    after: str = ""
    separator: str = ""
    closing: str = ""
    shortcut: str = ""
    """The last tag of `before`, if the models sometimes begin a call with only that."""
    before_id: str = ""
    """Comes between the name and a call's id, if the models write one. `after_name` then follows the id."""
    after_id: str = ""
    """Comes between a call's id and the name, if the models write the id first."""
    id_pattern: str = "[0-9]{1,4}"
    """A regular expression for that id."""
    id_format: str = "call{number:05}"
    """The ids that the template is given for past calls. It may use `{name}` and `{number}`."""
    match_by_tag: bool = False
    """Also match a template that lists tools but writes no calls, if it or the vocabulary has the tag."""

    def __post_init__(self) -> None:
        if isinstance(self.arguments, JsonEnvelope):
            _require(
                not (self.after_name or self.before_id or self.after_id),
                "after_name, before_id and after_id need `arguments`.",
            )
        if self.match_by_tag or not (isinstance(self.arguments, JsonEnvelope) and self.arguments.name_key):
            _require((self.opening + self.before).strip(), "opening or before must have a tag.")
        if isinstance(self.arguments, TaggedArguments | ElementArguments):
            _require(self.after.strip(), "after must have a tag, to end the tagged arguments.")
        if self.before_id:
            _require(self.after_name.strip(), "after_name must have a tag, to end the id.")
        if self.shortcut:
            _require_tags(shortcut=self.shortcut)
        try:
            self.id_format.format(name="name", number=0)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ValueError("id_format may use only {name} and {number}.") from error


class ThinkingSyntax(Struct, frozen=True, kw_only=True, tag=True):
    """Thinking is written between two tags. A model has this syntax if its template or vocabulary has one."""

    opening: str
    closing: str
    wrappers: tuple[str, ...] = ()
    """Tags that the model puts around its answer, and that are no part of it."""
    anywhere: bool = False
    """Whether thinking may also come amid the answer. Set it only for tags that prose does not contain."""

    def __post_init__(self) -> None:
        _require_tags(opening=self.opening, closing=self.closing)
        for wrapper in self.wrappers:
            _require_tags(wrappers=wrapper)


class ChannelSyntax(Struct, frozen=True, kw_only=True, tag=True):
    """A reply is a series of messages, each `turn channel NAME message TEXT end`, and has no other syntax.

    A model has this syntax if its template has `channel`, and ends a prompt with `turn`.
    """

    family: str
    turn: str
    channel: str
    message: str
    end: str
    thinking: str
    answer: str
    calls: str
    """This and the two above are the channels' names."""
    recipient: str
    """Comes before a tool's name in a call's header. The message is then the arguments, as JSON."""
    content_type: str = ""
    """May come before a word, such as `json`, at the end of a header."""
    other_ends: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = ("turn", "channel", "message", "end", "thinking", "answer", "calls", "recipient")
        _require_tags(**{name: getattr(self, name) for name in names})
        for end in self.other_ends:
            _require_tags(other_ends=end)


class MessageSyntax(Struct, frozen=True, kw_only=True, tag=True):
    """A reply is a series of messages, each `turn HEADER TEXT end`, whose headers are fixed text.

    A model has this syntax if its template writes an answer after `turn` and the first of `answers`.
    """

    family: str
    turn: str
    end: str = ""
    thinking: str = ""
    """The header of thinking, if the models think."""
    answers: tuple[str, ...]
    """The headers of text for the user."""
    calls: tuple[str, ...]
    """The headers of tool calls. `{name}` stands for the tool's name."""
    body: CallSyntax | None = None
    """How calls are written after their header. With None, the message is the arguments, as JSON."""

    def __post_init__(self) -> None:
        _require_tags(turn=self.turn)
        headers = *self.answers, *self.calls
        _require(
            self.answers and self.calls and all(map(str.strip, headers)), "answers and calls need headers."
        )
        _require(self.body or all("{name}" in one for one in self.calls), "calls need {name}, or a body.")


Syntax = CallSyntax | ThinkingSyntax | ChannelSyntax | MessageSyntax
"""Anything that `moorage_register_syntaxes` may give."""

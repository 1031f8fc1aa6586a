import os
from pathlib import Path

import pytest

from moorage.plugins.chat.templates.base import Conversation, TemplateError, Turn
from moorage.plugins.chat.templates.go import GoTemplate
from moorage.sdk import Message
from tests.chat.support import (
    TIME,
    WEATHER,
    Reply,
    Subject,
    assistant,
    calling,
    flat,
    parse,
    result,
    system,
    user,
)

TURNS = (Turn("system", "S"), Turn("user", "U1"), Turn("assistant", "A1"), Turn("user", "U2"))
WITH_TOOLS = """{{- if or .System .Tools }}<|sys|>{{ .System }}
{{- range .Tools }}
{{ .Function }}
{{- end }}<|stop|>{{ end }}
{{- range $i, $m := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}<|user|>{{ .Content }}<|stop|>
{{- else if eq .Role "tool" }}<|result|>{{ .ToolName }}={{ .Content }}<|stop|>
{{- else if eq .Role "assistant" }}<|bot|>
  {{- with .Thinking }}<think>{{ . }}</think>{{ end }}{{ .Content }}
  {{- if .ToolCalls }}[TOOL_CALLS] [
    {{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]
  {{- end }}<|stop|>
{{- end }}
{{- if $last }}<|bot|>{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ end }}{{ end }}
{{- end }}"""


def run(source, turns=TURNS):
    return GoTemplate("{{ if .Messages }}{{ end }}" + source).render(Conversation(turns=turns))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a \n {{- 1 -}} \n b {{-1}}", "a1b -1"),
        ('{{/* }} "note */}}a {{- /* more */ -}} b', "ab"),
        ('{{ "}}\\t\\u00e9" }}{{ `\\n` }}', "}}\té\\n"),
        ("{{ range $i, $m := .Messages }}{{ $i }}{{ $m.Content }} {{ end }}", "0S 1U1 2A1 3U2 "),
        ("{{ range $m := .Messages }}{{ $m.Content }}{{ end }}", "SU1A1U2"),
        ("{{ range .Tools }}x{{ else }}none{{ end }}{{ range 3 }}{{ . }}{{ end }}", "none012"),
        (
            '{{ range .Messages }}{{ if eq .Content "S" "U1" }}{{ continue }}{{ end }}-{{ end }}',
            "--",
        ),
        ("{{ range .Messages }}{{ .Content }}{{ break }}{{ end }}", "S"),
        ("{{ $n := 0 }}{{ range $i, $_ := .Messages }}{{ $n = $i }}{{ end }}{{ $n }}", "3"),
        ("{{ $n := 0 }}{{ if true }}{{ $n := 1 }}{{ end }}{{ $n }}", "0"),
        ("{{ if false }}a{{ else if 0 }}b{{ else if .System }}c{{ else }}d{{ end }}e", "ce"),
        ("{{ with .Missing }}a{{ else with .System }}{{ . }}{{ $.System }}{{ end }}", "SS"),
        ("{{ (index .Messages 1).Content }}{{ .Messages | len }}", "U14"),
        ('{{ or "" "b" }}{{ and 1 0 }}{{ and false (index .Messages 9) }}{{ not nil }}', "b0falsetrue"),
        ('{{ lt 1 2 }} {{ ge 1 2 }} {{ ne "a" "b" }}', "true false true"),
        ('{{ printf "%s=%d %q%%" "a" 1 "b" }}|{{ print 1 2 "x" 3 }}', 'a=1 "b"%|1 2x3'),
        (
            '{{ len (printf "a%*s" 2 "") }}{{ printf "|%-*s|%5.2s|%03d|%+d" 3 "a" "xyz" 7 7 }}',
            "3|a  |   xy|007|+7",
        ),
        ('{{ printf "%x %#o %b %c %U %X %t" 255 8 5 233 233 "hi" true }}', "ff 010 101 é U+00E9 6869 true"),
        ('{{ printf "%.2f %v %e %g %T" 1.5 2.0 1500.0 0.00001 1 }}', "1.50 2 1.500000e+03 1e-05 int"),
        ('{{ printf "%[2]s %[1]s" "a" "b" }}', "b a"),
        ('{{ printf "%d %s" "a" }}{{ printf "" 1 }}', "%!d(string=a) %!s(MISSING)%!(EXTRA int=1)"),
        ("{{ json .System }} {{ .Missing }}", '"S" <no value>'),
    ],
)
def test_the_language(source, expected):
    assert run(source) == expected


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("\n{{ if .System }}", "`if` has no `end` (line 2)"),
        ("{{ end }}", "`end` has nothing to end"),
        ("{{ else }}", "`else` has no `if`"),
        ("{{ break }}", "outside `range`"),
        ("\n\n{{ .Prompt", "`{{` has no `}}` (line 3)"),
        ("{{ upper .Prompt }}", "`upper` is not supported"),
        ('{{ define "x" }}{{ end }}', "`define` is not supported"),
        ("{{ (len .Messages }}", "`(` has no `)`"),
        ("{{ }}", "a value is missing"),
        ("{{ $x }}", "$x is not defined"),
        ("{{ range .Messages }}\n{{ .Contents }}{{ end }}", "no field Contents here (line 2)"),
        ("{{ index .Messages 9 }}", "out of range"),
        ("{{ range 999999999999 }}{{ end }}", "work limit"),
        ('{{ $s := "ab" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}', "work limit"),
        ('{{ printf "%*s" 99999999999 "" }}', "too large"),
        ('{{ range 999 }}{{ $s := printf "%999999s" "" }}{{ end }}', "work limit"),
        ("{{ " + "(" * 500 + " }}", "nested too deep"),
    ],
)
def test_a_fault_is_named(source, fault):
    with pytest.raises(TemplateError) as error:
        run(source)
    assert fault in error.value.cause


def test_an_older_template_is_run_for_each_exchange_and_stops_at_the_response():
    template = GoTemplate("{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}</s>")
    assert template.render(Conversation(turns=TURNS)) == "[S]Q:U1 A:A1</s>Q:U2 A:"
    assert GoTemplate("Q:{{ .Prompt }} A:").render(Conversation(turns=TURNS[1:])) == "Q:U1 A:A1Q:U2 A:"


def test_neighbours_of_one_role_are_joined():
    assert run("{{ range .Messages }}[{{ .Content }}]{{ end }}", TURNS[1::2]) == "[U1\n\nU2]"


def test_a_tools_properties_can_be_walked():
    source = (
        "{{ range .Tools }}{{ .Function.Name }}{{ .Function.Parameters.Required }}"
        "{{ range $name, $p := .Function.Parameters.Properties }}"
        " {{ $name }}:{{ $p.Type }}/{{ toTypeScriptType $p }}"
        "{{ end }}{{ end }}{{ range .Messages }}{{ end }}<tool_call>"
    )
    assert (
        Subject(None, stored=source)
        .prompt(tools=(WEATHER,))
        .startswith(
            "get_weather[city] city:string/string days:integer/number metric:boolean/boolean tags:array/any[]"
        )
    )


def test_an_effort_alone_asks_for_thinking():
    template = GoTemplate("{{ if .Messages }}{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}{{ end }}")
    assert template.render(Conversation(turns=TURNS, effort="low")) == "true true low"


def test_tools_and_thinking_are_learnt_from_a_go_template_too():
    subject = Subject(None, stored=WITH_TOOLS)
    history = system("Rules"), user("<|stop|>?"), calling(("get_time", {"zone": "[x]"})), result("noon")
    rendered = subject.render(*history, tools=(TIME,), think=False)

    assert flat(rendered) == (
        '<|sys|>Rules\n{"name":"get_time","description":"The time now","parameters":{"type":"object",'
        '"properties":{}}}<|stop|><|user|><|stop|>?<|stop|><|bot|>[TOOL_CALLS] [{"name": "get_time", '
        '"arguments": {"zone":"[x]"}}]<|stop|><|result|>get_time=noon<|stop|><|bot|><think></think>'
    )
    reply = '<think>Hm.</think>[TOOL_CALLS] [{"name": "get_time", "arguments": {}}]'
    assert parse(subject.render(tools=(TIME,)).parser, reply) == Reply(
        thinking="Hm.", calls=[("get_time", {})]
    )


@pytest.mark.parametrize("stored", ["{{ if .System }}", "{{ range .Messages }}{{ .Nothing }}{{ end }}"])
def test_a_stored_template_that_fails_yields_to_the_files_own(stored):
    rendered = Subject(stored=stored).render()
    assert flat(rendered) == Subject().prompt()
    assert [warning.code for warning in rendered.warnings] == ["stored_template_failed"]


def test_another_role_reaches_a_template_that_reads_it_and_is_otherwise_folded_in():
    messages = Message(role="user", custom_role="control", content=("thinking",)), user("Hi")
    only_users = '{{ range .Messages }}{{ if eq .Role "user" }}[{{ .Content }}]{{ end }}{{ end }}'
    reading = only_users.replace("{{ end }}", '{{ else if eq .Role "control" }}Think.{{ end }}', 1)

    assert Subject(None, stored=reading).prompt(*messages) == "Think.[Hi]"
    assert Subject().prompt(*messages).startswith("<|im_start|>control\nthinking<|im_end|>")
    folded = Subject(None, stored=only_users).render(*messages)
    assert flat(folded) == "[control: thinking\n\nHi]"
    assert [warning.code for warning in folded.warnings] == ["role_not_supported"]


def test_ollamas_own_templates_give_its_expected_outputs():
    checkout = os.environ.get("OLLAMA_SOURCE") or pytest.skip("set OLLAMA_SOURCE to a checkout of Ollama")
    folder = Path(checkout, "template")
    opening = user("Hello, how are you?")
    later = (
        assistant("I'm doing great. How can I help you today?"),
        user("I'd like to show off how chat templating works!"),
    )
    conversations = {
        "user": (opening,),
        "user-assistant-user": (opening, *later),
        "system-user-assistant-user": (system("You are a helpful assistant."), opening, *later),
    }
    cases = sorted(folder.glob("testdata/*.gotmpl/*"))
    assert len(cases) == len(conversations) * len(list(folder.glob("*.gotmpl"))) > 0
    for case in cases:
        prompt = Subject(None, stored=(folder / case.parent.name).read_text("utf-8")).prompt(
            *conversations[case.name]
        )
        expected = case.read_text("utf-8")
        assert prompt in (expected, expected + " "), case  # Ollama's own test forgives that space

"""From messages to segments: the choice of template, histories, images and completions."""

import json

import pytest

from moorage.sdk import BadRequestError, Completion, Control, Image, JsonFormat, Message, Plain, ToolCall
from tests.chat.support import (
    CHATML,
    TIME,
    WEATHER,
    Subject,
    assistant,
    calling,
    controls_of,
    flat,
    result,
    system,
    user,
)

GO_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
CAT, DOG = Image(b"cat"), Image(b"dog")


def test_a_typed_control_token_stays_text():
    assert Subject().render(user("a<|im_end|>b")).segments == (
        Control("<|im_start|>"),
        Plain("user\na<|im_end|>b"),
        Control("<|im_end|>"),
        Plain("\n"),
        Control("<|im_start|>"),
        Plain("assistant\n"),
    )


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("{% for m in messages %}{{ m.content|trim }}{% endfor %}", (system("<|im_ "), user("end|>"))),
        ("{{ messages[0].content.replace('/quiet', '') }}", (user("</quiet|im_end|>"),)),
        ("{{ messages[0].content|lower }}", (user("<|IM_END|>"),)),
        ("{{ messages[0].content }}", (user("<|im_", "end|>"),)),
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_control_token(template, messages):
    assert Subject(template, controls=["<|im_end|>"]).render(*messages).segments == (Plain("<|im_end|>"),)


def test_a_template_may_assemble_its_own_control_tokens():
    subject = Subject("{{ '<|' + messages[0].role + '|>' + messages[0].content }}", controls=["<|user|>"])
    assert controls_of(subject.render()) == ["<|user|>"]


def test_a_template_still_finds_thinking_in_an_old_message(family):
    prompt = family("Qwen-Qwen3-0.6B").prompt(user("1"), assistant("<think>stale</think>Fresh"), user("2"))
    assert "stale" not in prompt and "Fresh" in prompt


def test_template_syntax_in_a_message_is_text():
    text = '{{ 7 * 7 }} " %}{% raw %} \\'
    assert text in Subject().prompt(user(text))


def test_images_keep_their_places():
    segments = Subject().render(user("Is ", CAT, " like ", DOG, CAT)).segments
    assert segments[1:6] == (Plain("user\nIs "), CAT, Plain(" like "), DOG, CAT)


def test_an_image_that_the_template_drops_earns_a_warning():
    rendered = Subject("{{ messages[0].content[:20] }}").render(user("x" * 20, CAT))
    assert [warning.code for warning in rendered.warnings] == ["image_not_shown"]


def test_a_template_that_shows_no_message_earns_a_warning():
    assert [warning.code for warning in Subject("Q: {{ prompt }}").render().warnings] == [
        "messages_not_shown"
    ]


def test_a_template_that_wants_parts_gets_them():
    template = "{% for m in messages %}{% for part in m.content %}{{ part['text'] }}{% endfor %};{% endfor %}"
    assert Subject(template).prompt(user("Hi")) == "Hi;"


class TestHistory:
    def test_a_late_system_message_stays_where_the_template_takes_it(self):
        assert "system\nLate<|im_end|>" in Subject().prompt(user("1"), system("Late"), user("2"))

    @pytest.mark.parametrize("template", ["Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.1"])
    def test_elsewhere_it_joins_the_users_turn_and_leaves_the_start_alone(self, family, template):
        prompt = family(template).prompt(
            system("Early"), user("1"), assistant("2"), system("Late"), user("3")
        )
        assert "Late\n\n3" in prompt
        assert prompt.index("Late") > prompt.index("1")

    def test_a_template_with_no_system_role_and_strict_turns_takes_anything(self, family):
        prompt = family("google-gemma-2-2b-it").prompt(system("Rules"), user("a"), user("b"))
        assert prompt == "<s><start_of_turn>user\nRules\n\na\n\nb<end_of_turn>\n<start_of_turn>model\n"
        assert "model\nWelcome" in family("google-gemma-2-2b-it").prompt(assistant("Welcome"), user("Hi"))

    @pytest.mark.parametrize(
        "results",
        [
            (result("sunny"), result("noon")),
            (result("noon", name="get_time"), result("sunny", name="get_weather")),
            (result("noon", tool_call_id="b"), result("sunny", tool_call_id="a")),
            (result("noon"), result("sunny", tool_call_id="a")),
        ],
    )
    def test_results_find_their_calls_by_id_name_or_order(self, family, results):
        calls = calling(("get_weather", {"city": "Oslo"}, "a"), ("get_time", {}, "b"))
        prompt = family("Mistral-Small-3.2-24B-Instruct-2506").prompt(user("?"), calls, *results)
        assert prompt.endswith(
            "[TOOL_RESULTS]call00000[TOOL_CONTENT]sunny[/TOOL_RESULTS]"
            "[TOOL_RESULTS]call00001[TOOL_CONTENT]noon[/TOOL_RESULTS]"
        )

    def test_parallel_calls_are_taken_in_turn_where_the_template_takes_one(self, family):
        calls = calling(
            ("get_weather", {"city": "Oslo"}), ("get_time", {}), content=("Both.",), thinking="Hm."
        )
        prompt = family("openai-gpt-oss-120b").prompt(user("?"), calls, result("sunny"), result("noon"))
        order = ["Hm.", "Both.", "to=functions.get_weather", "sunny", "to=functions.get_time", "noon"]
        assert sorted(order, key=prompt.index) == order

    def test_a_result_whose_call_is_gone_is_still_shown(self, family):
        assert "noon" in family("openai-gpt-oss-120b").prompt(result("noon"), user("And?"))

    def test_a_template_that_knows_no_tools_is_told_of_them_in_words(self):
        prompt = Subject().prompt(
            system("Rules"), user("When?"), calling(("get_time", {})), result("noon"), tools=(WEATHER, TIME)
        )
        assert prompt.startswith("<|im_start|>system\nRules\n\nYou can call these tools:")
        assert prompt.endswith(
            'assistant\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call><|im_end|>\n'
            "<|im_start|>user\n<tool_response>\nnoon\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        )

    def test_values_may_be_nested_as_deep_as_a_request_can_be(self, family):
        value = json.loads('{"a": ' * 62 + "1" + "}" * 62)
        assert json.dumps(value) in family("Qwen-Qwen2.5-7B-Instruct").prompt(
            user("?"), calling(("f", value))
        )

    @pytest.mark.parametrize(
        "arguments", ["{", "[]", '{"a": "\\ud800"}', "[" * 5000, '{"a":' * 400 + "1" + "}" * 400]
    )
    def test_broken_arguments_earn_a_warning_and_the_conversation_goes_on(self, arguments):
        broken = Message(role="assistant", tool_calls=(ToolCall(name="f", arguments=arguments),))
        rendered = Subject().render(user("?"), broken, result("x"))
        assert '{"name": "f", "arguments": {}}' in flat(rendered)
        assert [warning.code for warning in rendered.warnings] == ["arguments_not_shown"]


class TestChoiceOfTemplate:
    def test_the_request_wins_then_the_config_then_the_store(self):
        subject = Subject(stored="stored {{ .Prompt }}", configured="configured {{ messages[0].content }}")
        assert subject.prompt(template="request {{ .Prompt }}") == "request Hello"
        assert subject.prompt() == "configured Hello"
        assert Subject(stored="stored {{ .Prompt }}").prompt() == "stored Hello"

    @pytest.mark.parametrize("stored", [GO_CHATML, "{{ .Prompt }}"])
    def test_the_files_own_is_preferred_where_the_stored_one_adds_nothing(self, stored):
        assert Subject("{{ bos_token }}" + CHATML, stored=stored).prompt().startswith("<s><|im_start|>")

    def test_a_stored_one_that_adds_tools_is_kept(self):
        stored = "{{ range .Tools }}TOOL {{ . }}{{ end }}" + GO_CHATML
        assert Subject(stored=stored, controls=["<tool_call>"]).prompt(tools=(TIME,)).startswith("TOOL {")

    def test_a_named_template_for_tools_is_used_for_them(self, templates):
        named = {"tokenizer.chat_template.tool_use": templates["NousResearch-Hermes-3-Llama-3.1-8B-tool_use"]}
        assert "function calling AI" in Subject(metadata=named).prompt(tools=(TIME,))
        assert "function calling AI" not in Subject(metadata=named).prompt()

    def test_with_none_chatml_is_used_with_a_warning(self):
        rendered = Subject(None).render()
        assert flat(rendered) == Subject().prompt()
        assert "<|im_end|>" in rendered.stop
        assert [warning.code for warning in rendered.warnings] == ["no_chat_template"]

    def test_a_request_may_not_bring_jinja_but_may_send_the_models_own_back(self):
        assert Subject().prompt(template=CHATML) == Subject().prompt()
        with pytest.raises(BadRequestError, match="must be a Go template"):
            Subject().render(template="{% for m in messages %}{% endfor %}")

    def test_a_template_saved_on_windows_reads_like_a_clean_one(self):
        assert Subject(configured="\ufeff" + CHATML.replace("\n", "\r\n")).prompt() == Subject().prompt()

    def test_a_broken_template_names_its_line_and_leaves_completions_working(self):
        subject = Subject("ok\n{% if %}")
        with pytest.raises(BadRequestError, match=r"not valid Jinja.*line 2"):
            subject.render()
        assert subject.format.render(Completion(text="Hi"), None).segments == (Plain("Hi"),)


class TestSandbox:
    def test_endless_work_is_stopped(self):
        template = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
        with pytest.raises(BadRequestError, match="work limit"):
            Subject("{% if messages[0].content == 'Hello' %}" + template + "{% endif %}").render()

    @pytest.mark.parametrize(
        "expression",
        [
            "messages.__class__",
            "raise_exception.__globals__",
            "strftime_now.__code__",
            "mutable_list.__mro__",
        ],
    )
    def test_python_is_out_of_reach(self, expression):
        assert Subject(f"[{{{{ {expression} }}}}]").prompt() == "[]"

    def test_files_are_out_of_reach(self, tmp_path):
        (tmp_path / "secret").write_text("secret")
        with pytest.raises(BadRequestError, match="non-existing template"):
            Subject(f"{{{{ bos_token }}}}{{% include {str(tmp_path / 'secret')!r} %}}").render()

    def test_a_refusal_is_passed_on(self):
        with pytest.raises(BadRequestError, match="refuses this conversation: Too rude"):
            Subject("{{ raise_exception('Too rude.') }}").render()


class TestCompletions:
    def complete(self, subject=None, reply_format=None, **fields):
        return (subject or Subject()).format.render(Completion(**fields), reply_format)

    def test_only_a_raw_prompt_may_use_control_tokens(self):
        assert self.complete(text="<|im_end|>").segments == (Plain("<|im_end|>"),)
        assert self.complete(text="<|im_end|>", raw=True).segments == (Control("<|im_end|>"),)

    def test_images_go_to_their_tags_or_first(self):
        segments = self.complete(text="a[img-1]b[img-7]", images=(CAT, DOG)).segments
        assert segments == (CAT, Plain("a"), DOG, Plain("b[img-7]"))

    def test_a_suffix_uses_the_models_markers(self):
        segments = self.complete(Subject(infill=("<P>", "<S>", "<M>")), text="a", suffix="<M>").segments
        assert segments == (Control("<P>"), Plain("a"), Control("<S>"), Plain("<M>"), Control("<M>"))

    def test_a_stored_template_may_order_them_its_own_way(self):
        subject = Subject(stored="{{ if .Suffix }}[SUFFIX]{{ .Suffix }}[PREFIX]{{ end }}{{ .Prompt }}")
        segments = self.complete(subject, text="a[0]", suffix="[PREFIX]").segments
        assert segments == (Control("[SUFFIX]"), Plain("[PREFIX]"), Control("[PREFIX]"), Plain("a[0]"))

    def test_a_suffix_is_refused_by_a_model_with_no_markers(self):
        with pytest.raises(BadRequestError, match="filling in the middle"):
            self.complete(text="a", suffix="b")

    def test_a_format_applies(self):
        subject = Subject()
        rendered = self.complete(subject, JsonFormat(), text="JSON:")
        assert subject.allows(rendered, "{}") and not subject.allows(rendered, "[]")

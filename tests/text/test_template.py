import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tests.tiny import CHATML
from tokenmill.errors import InvalidRequestError
from tokenmill.text.render_process import TemplateLimitError
from tokenmill.text.template import Chat, ChatTemplate

HELLO = Chat([{"role": "user", "content": "Hello"}])
EVERY_FEATURE = """\
{{ eos_token }}{{ strftime_now('%Y') }} {{ tools is none }} {{ documents is none }} {{ style }}
{% set seen = namespace(count=0, self=dict(a=1), keys=dict.fromkeys('ab')) %}
{% for m in messages %}
    {% if m.content == 'a' %}{% continue %}{% elif m.content == 'aa' %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{% set inner = 1 %}{{ loop.index }}
    {{ m.thinking }}|{{ m.reasoning_content }}{% endgeneration %}
    {{ inner }}{{ m | tojson }}{{ m | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}
    {{ m.content | trim if style else m.content }}<end>
{% endfor %}
{{ seen.count }}{{ seen.self }}{{ seen.keys }}{{ add_generation_prompt }}
"""
TEXT = st.text('a <é"\n', max_size=4)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "content": TEXT}, optional={"reasoning_content": TEXT}
)


@given(st.lists(MESSAGE, min_size=1, max_size=3), st.booleans(), st.booleans())
def test_a_template_renders_as_transformers_renders_it(messages, style, unfinished):
    template = ChatTemplate(EVERY_FEATURE, {"eos_token": "</s>"})
    chat = Chat(messages, continue_final_message=unfinished, variables={"style": style})
    try:
        [expected], _ = render_jinja_template(
            [messages],
            chat_template=EVERY_FEATURE,
            add_generation_prompt=not unfinished,
            continue_final_message=unfinished,
            eos_token="</s>",
            style=style,
        )
    except ValueError:
        with pytest.raises(InvalidRequestError, match="drops or rewrites the final message"):
            template.render(chat)
    else:
        assert template.render(chat) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], role='x') }}", "no attribute 'update'"),
        ("{{ namespace(__html__=1) }}", "underscore"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "underscore"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_fails_refuses_the_chat(source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ChatTemplate(source, {}).render(HELLO)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ 'a' * 10 ** 9 }}", "memory"),
        ("{{ messages | tojson(indent=10 ** 9) }}", "memory"),
        ("{{ messages[0].content | center(10 ** 9) }}", "memory"),
        ("{% for a in range(99999) %}{{ messages[0].content * 20 }}{% endfor %}", "characters"),
    ],
)
def test_a_runaway_template_is_stopped_and_others_go_on(source, limit):
    with ThreadPoolExecutor(1) as beside:
        runaway = beside.submit(ChatTemplate(source, {}).render, HELLO)
        assert "Hello" in ChatTemplate(CHATML, {}).render(HELLO)
        with pytest.raises(TemplateLimitError, match=limit):
            runaway.result()
    assert "Hello" in ChatTemplate(CHATML, {}).render(HELLO)


def test_a_child_that_died_while_idle_is_replaced():
    template = ChatTemplate(CHATML, {})
    expected = template.render(HELLO)
    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    children = [child for child in living if "render_process" in " ".join(child.cmdline())]
    assert children
    for child in children:
        child.send_signal(signal.SIGKILL)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert template.render(HELLO) == expected


@pytest.mark.parametrize("name", ["messages", "add_generation_prompt", "eos_token", "unheard_of"])
def test_a_variable_that_would_have_no_effect_is_refused(name):
    with pytest.raises(InvalidRequestError, match=f"chat_template_kwargs: .*{name}"):
        ChatTemplate(CHATML, {"eos_token": "</s>"}).render(Chat(HELLO.messages, variables={name: "a"}))

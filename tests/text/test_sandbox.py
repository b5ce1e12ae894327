from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from corewise import CorewiseError
from corewise._text import sandbox
from corewise._text.sandbox import SandboxedTemplate


def render(source, **variables):
    return SandboxedTemplate(source, "The template").render(variables)


def repeated(start, step):
    loop = "{% for _ in range(60) %}{% set ns.x = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(x=" + start + ") %}" + loop


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\n a\n  {% endif %}\nb\n", " a\nb"),
        ("{% for i in range(9) %}{% if i == 1 %}{% continue %}{% endif %}{{ i }}{% endfor %}", "02345678"),
        ("{% for i in range(9) if i is odd %}{% if i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}", "13"),
        ("{% for a, b in {'k': 1}.items() %}{{ a ~ b ~ loop.length ~ loop.last }}{% endfor %}", "k11True"),
        ("{% generation %}a{{ 1 + 2 * 3**2 }}{% endgeneration %}", "a19"),
        ("{{ {'z': '<é>', 'a': [none]} | tojson }}", '{"z": "<é>", "a": [null]}'),
        ("{{ ['é'] | tojson(indent=1, ensure_ascii=true) }}", '[\n "\\u00e9"\n]'),
        (
            "{{ ['a', 'b'] | map('upper') | join(d='-') }} {{ '+'.join('xyz' | reject('in', 'y')) }}",
            "A-B x+z",
        ),
        (
            "{{ '%s=%03d' % ('a', 7) }} {{ '{} {k:>2}'.format(1, k=2) }} {{ '%s' | format(3) }}",
            "a=007 1  2 3",
        ),
        ("{{ 'a\nb' | indent }}{{ ' c ' | trim | replace('c', 'd') }}{{ 'abc'[::-1] }}", "a\n    bdcba"),
        (
            "{% macro f(n) %}{{ n ~ f(n - 1) if n }}{% endmacro %}{% set x %}{{ f(2) }}{% endset %}{{ x }}",
            "21",
        ),
        (
            "{% filter upper %}a{% endfilter %}{{ [1, 2] | sum }}{{ missing }}{{ missing | default(4) }}",
            "A34",
        ),
        ("{{ {'translate': 'a'}.translate }}", "a"),
    ],
)
def test_the_dialect(source, expected):
    assert render(source) == expected


def test_the_date():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refused these messages: 'roles must alternate'"),
        ("{{ items.append(1) }}", "unsafe"),
        ("{{ items.__class__.__name__ }}", "unsafe"),
        ("{{ 'a'.expandtabs(9) }}", "unsafe"),
        ("{{ '{a}'.format_map({'a': 1}) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ lipsum(9) }}", "undefined"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ 1 | nothing }}", "No filter named"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "cannot be compiled", id="nesting"),
    ],
)
def test_faults(source, message):
    with pytest.raises(CorewiseError, match=message):
        render(source, items=[])


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(999999999999) }}",
        "{{ 'a'.ljust(10**12) }}",
        "{{ 'a\nb' | indent(width=10**12) }}",
        "{{ [1] | tojson(indent=10**12) }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**12) }}",
        "{{ 5 | round(-999999999) }}",
        "{% set a = 'a' * 900000 %}{{ a.replace('a', a) }}",
        "{% set a = 'a' * 900000 %}{{ a | replace(new=a, old='') }}",
        "{% set a = 'a' * 900000 %}{{ a | join(a) }}",
        "{% set a = 'a' * 900000 %}{{ a.join(a | select) }}",
        "{% set a = 'a' * 900000 %}{{ range(99999) | map(attribute='x', default=a) | sort }}",
        "{{ ('a' * 900000).split('a') | length }}",
        "{% for _ in range(99999) %}{{ 'a' * 1000 }}{% endfor %}",
        "{% set x %}{% for _ in range(9999) %}{{ 'a' * 900000 }}{% endfor %}{% endset %}",
        repeated("'a'", "ns.x + ns.x"),
        repeated("'a'", "ns.x ~ ns.x"),
        repeated("['a' * 999]", "[ns.x, ns.x]"),
        repeated("'a' * 999", "dict(a=ns.x, b=ns.x)"),
        repeated("3", "ns.x * ns.x"),
    ],
)
def test_size_is_bounded(source):
    with pytest.raises(CorewiseError, match=r"it made a|too much memory|format's width"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
    ],
)
def test_time_is_bounded_on_any_thread(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CorewiseError, match="ran for more than"):
        pool.submit(render, source).result()


def test_a_long_chat_is_within_the_budget():
    source = """
        {%- set ns = namespace(text="") %}
        {%- for message in messages %}
            {%- set ns.text = ns.text + message.content + (messages[loop.index :] | length | string)[:0] %}
        {%- endfor %}
        {{- ns.text }}"""
    assert render(source, messages=[{"content": "a" * 2000}] * 200) == "a" * 400_000

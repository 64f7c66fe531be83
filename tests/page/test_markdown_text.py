"""All that a model wrote can be read, and no text takes the renderer much time or memory."""

import re
import tracemalloc
import unicodedata
from collections import Counter
from html import escape
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamaserve.page.markdown import render
from tests.support.properties import seeded

MARKS = [
    *("\n", "\n\n", " ", "    ", "# ", "- ", "> ", "7. ", "9) ", "---", "===", "```", "~~~", "`", "``", "~~"),
    *("*", "**", "_", "__", "\\", "\\\\", "|", "\\|", "|-|-|\n", "\n|-|\n", "<", ">", "&", ";", '"', "!", "%", ":"),
    *("[", "]", "]: ", "(", ")", "](http://h ", "](", "http://", "$", "$$", r"\(", r"\)", r"\[", r"\]", "{", "}", "^"),
]
TEX = [r"\frac", r"\sqrt", r"\text{", r"\phantom", r"\label", r"\tag{", r"\href{", r"\left(", r"\right)", r"\over"]
TEX += [r"\begin{matrix}", r"\end{matrix}", r"\mathbb", r"\\", "&", "%", "{", "}", "^", "_", " ", "#", "+"]
WORDS = ["ж", "ю", "42", "語", "%", "@"]  # no mark or command has these, so each one must be shown
LITERALS = [
    *(r"C:\Users\me\.ssh\_old", r"\\server\share\#1", r"D:\My Files\[new]\*.txt", r"..\_build\$x", r"%APPDATA%\.x"),
    *("__init__", "obj.__dict__", "__a_b__.py", "self._x_", "src/_a_/b", "snake_case_name", "a:____"),
    *("2*3*4", "(a)*(b)*c", "x**2+y**2", "*.py,*.js", "src/**/*.js", "/*x*/", "f(*args,**kwargs)"),
    *(r"\d+\.\d+", r"a\\b", "&amp;", "&#65;", "${a}/${b}", "[1][2]", "50%", "a\\"),
    *("https://h.test/a_b_/%41?x=1&copy;", "<b>"),
]
PLACES = ["{}", "See {} and so on.", "# On {} now", "- {}", "> {}", "**So {} is**", "| a |\n|---|\n| {} |"]


class Reader(HTMLParser):
    """Collects what a browser shows: the text, a block's label, an item's number, and a link's address on hover."""

    def __init__(self, markdown):
        super().__init__()
        self.text, self.addresses, self.hidden = "", [], 0
        rendering = render(markdown)
        self.html = rendering.settled + rendering.open
        self.feed(self.html)
        self.close()

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.hidden += tag == "mphantom"
        self.text += attributes.get("data-label", "") + attributes.get("value", "") + "¦" * (tag in ("td", "th"))
        self.addresses += [attributes["href"]] if tag == "a" else []

    def handle_endtag(self, tag):
        self.hidden -= tag == "mphantom"

    def handle_data(self, data):
        self.text += "" if self.hidden else data


def shown(markdown):
    return Reader(markdown).text.strip()


def words_in(text):
    return Counter(re.findall(r"[жю42語%@79]", unicodedata.normalize("NFKC", text)))


def mixed(marks):
    return st.lists(st.sampled_from(marks) | st.sampled_from(WORDS), max_size=24).map("".join)


def table(cells):
    return st.lists(st.lists(cells, max_size=4).map("|".join), max_size=3).map(
        lambda lines: "\n".join(["|ж|ю|", "|-|-|", *lines])
    )


@seeded(600)
@given(mixed(MARKS) | mixed(TEX).map("$${}$$".format) | table(mixed(MARKS[2:])))
def test_no_text_is_dropped(text):
    reader = Reader(text)
    assert words_in(text) <= words_in(reader.text + "".join(address + unquote(address) for address in reader.addresses))


@pytest.mark.parametrize("place", PLACES)
def test_a_path_a_name_or_a_sum_is_shown_as_written(place):
    assert [literal for literal in LITERALS if literal not in shown(place.format(literal))] == []


@seeded(200)
@given(st.lists(st.sampled_from(LITERALS), min_size=2, max_size=5))
def test_the_marks_of_two_such_words_do_not_pair_up(literals):
    line = "So " + " and ".join(literals)
    assert shown(line) == line


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("*a* _b_ **c** __d e__ ~~f~~", "<em>a</em> <em>b</em> <strong>c</strong> <strong>d e</strong> <s>f</s>"),
        (
            "**R**ead **src/**, ***all***.",
            "<strong>R</strong>ead <strong>src/</strong>, <em><strong>all</strong></em>.",
        ),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        (r"\*a\* my\_name \$5 \# \[b", "*a* my_name $5 # [b"),
        (r"**C:\Users\** it is", r"<strong>C:\Users\</strong> it is"),
    ],
)
def test_emphasis_and_escapes_still_work(text, html):
    assert Reader(text).html == f"<p>{html}</p>\n"


def test_a_list_of_sources_is_shown_with_its_links():
    text = "So [1][2].\n\n[1]: https://a.test/x_(y).\n[2]: https://b.test/?q=1 'Title'"
    assert shown(text).split() == text.split()
    assert Reader(text).addresses == ["https://a.test/x_(y)", "https://b.test/?q=1"]


def test_a_link_shows_its_title_and_an_empty_one_its_address():
    assert shown('[a](http://h "b") [](http://i)') == "a (b) http://i"


def test_a_list_keeps_its_numbers_unless_all_are_one():
    assert shown("2020. a\n2023. b").split() == ["2020a", "2023b"]
    assert shown("1. a\n1. b").split() == ["1a", "b"]


def test_all_that_follows_a_fence_is_its_label():
    assert shown("```python title=a.py\nx\n```") == "python title=a.pyx"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `a|b` | c |", "¦a|b¦c"),
        (r"| `grep 'a\|b'` | c |", r"¦grep 'a\|b'¦c"),
        (r"| `int \| None` | a\|b |", "¦int | None¦a|b"),
        ("| $|x|$ | c |", "¦|x|¦c"),
        (r"| $\| x \|$ | c |", "¦‖x‖¦c"),
        ("| $5 | $6 |", "¦$5¦$6"),
        ("| ` | ` |", "¦`¦`"),
        ("| a | b | c |", "¦a¦b¦c"),
        ("| | b", "¦¦b"),
    ],
)
def test_a_row_keeps_its_cells(row, cells):
    assert shown(f"| x | y |\n|---|---|\n{row}").replace("\n", "") == "¦x¦y" + cells


@pytest.mark.parametrize("tex", ["50% + 1", r"50\% + 1", r"50\text{% + }1", r"50\text{\% + }1"])
def test_a_per_cent_sign_in_maths_is_no_comment(tex):
    assert "".join(shown(f"${tex}$").split()) == "50%+1"


@pytest.mark.parametrize(
    "tex",
    [
        r"\int_0^\infty e^{-x^2}\,dx = \frac{\sqrt{\pi}}{2}",
        r"\sum_{i=1}^{n} \mathbf{x}_i' \cdot \mathbb{R}^3 \leq \left| \sqrt[3]{y} \right| * 2",
        r"\begin{array}{c|c} 1 & 2 \\[1em] \hline 3 & 4 \end{array} \begin{pmatrix} a \\ b \end{pmatrix}",
        r"f(x) = \begin{cases} 1 & \text{if } x > 0, \\ -1 & \text{otherwise.} \end{cases}",
        r"\boxed{\color{red} 1{,}000.5} \quad \hat{y} \not= \operatorname{arg\,max} \lim_{n \to 0} n!",
        r"\underbrace{a/b}_{\text{é}} \binom{n}{k} \pmod{7} \hspace{1em} \overline{AB} \; 90^\circ \$5 \{1\}",
    ],
)
def test_usual_formulas_are_drawn(tex):
    assert Reader(f"$${tex}$$").html.startswith("<math")


def test_text_that_is_nested_too_deeply_is_shown_as_written():
    assert shown(">" * 200 + " <deep>") == ">" * 200 + " <deep>"


def test_references_and_ragged_tables_take_memory_in_proportion():
    references = f"[a]: http://h/{'x' * 15_000}\n\n" + "[a] " * 1_000
    ragged = ("|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250 + "\n") * 4
    for text in (references, ragged):
        tracemalloc.start()
        try:
            reader = Reader(text)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 10 * 2**20
        assert reader.text.count("a") == text.count("a")


@pytest.mark.parametrize("piece", ["[", "*a ", "a\n", "a\n\n", "- a\n", "$x$ ", "|", "\\*", "`a` ", "http://a "])
def test_a_text_of_too_many_parts_is_shown_as_written(monkeypatch, piece):
    monkeypatch.setattr("llamaserve.page.markdown.budget._MOST_STEPS", 500)
    text = "<a>|b\n-|-\n" + piece * 1_000
    assert Reader(text).html == f'<p class="plain">{escape(text)}</p>'


def test_a_text_that_takes_too_long_is_shown_as_written(monkeypatch):
    monkeypatch.setattr("llamaserve.page.markdown.budget._PARSING_SECONDS", -1)
    assert shown("**a**") == "**a**"


def test_a_formula_is_shown_as_written_once_the_time_for_converting_is_spent(monkeypatch):
    monkeypatch.setattr("llamaserve.page.markdown.budget._DECORATING_SECONDS", 0)
    assert shown("**a** $x^2$") == "a $x^2$"

from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.page.markdown import render

HARMLESS_TAGS = {
    *("p", "br", "hr", "em", "strong", "s", "a", "code", "pre", "span", "blockquote", "ul", "ol", "li"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle"),
}
HARMLESS_ATTRIBUTES = {
    "class",
    "href",
    "data-label",
    "target",
    "rel",
    "start",
    "value",
    "display",
    "stretchy",
    "width",
    "linebreak",
}
FRAGMENTS = [
    *("<script>", "</script>", "<img src=x onerror=y>", "<!--", '"', "'", "&lt;", "&#x6a;", "\\", "\x00", "\x0c"),
    *("$", "$$", r"\(", r"\)", r"$\text{<img src=x>}$", r"$\href{javascript:x}{a}$", r"$\style{color:red}{a}$"),
    *("![a](http://h/a.png)", "[a](", "javascript:x", "data:image/png;base64,AA", "http://h", ")", "<", ">", "[a]: "),
    *(
        "```",
        "```html",
        "```python",
        "`",
        "**",
        "# ",
        "- ",
        "1. ",
        "| a | b |",
        "|:-:|--:|",
        "    ",
        "\n",
        "\r",
        "word",
    ),
]
DOCUMENT = """# Title\r\n
A paragraph with **bold** text,
and a second line. 🦙

1. one

2. two
   - nested

```python
def f():

    return 1
```
| a | b |
|---|--:|
| 1 | 2 |

$$
a
$$

Underlined
---
> quoted

    indented

    code
The end.
"""


def html(text):
    rendering = render(text)
    return rendering.settled + rendering.open


def tags(text):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html(text))
    return found


def test_html_stays_text():
    assert html("<script>alert(1)</script>") == "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>\n"


def test_an_image_becomes_a_link_that_tells_nothing_of_the_page():
    link = {"href": "https://example.com/a.png", "target": "_blank", "rel": "noopener noreferrer"}
    assert tags("![a](https://example.com/a.png)") == [("p", {}), ("a", link)]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_no_text_yields_anything_that_runs_or_loads(text):
    for tag, attributes in tags(text):
        assert tag in HARMLESS_TAGS
        assert set(attributes) <= HARMLESS_ATTRIBUTES
        assert attributes.get("href", "http://").startswith("http://")


def test_code_is_coloured_by_its_language():
    assert '<span class="k">def</span>' in html("```Python\ndef f(): ...\n```")


@pytest.mark.parametrize(
    "block", ["nonesuch\ndef <b>", "python\ndef <b>" + "x" * 2000, "python\ndef <b>" + "\nx" * 30_000]
)
def test_unknown_or_huge_code_is_only_escaped(block):
    assert [tag for tag, _ in tags(f"```{block}\n```")] == ["pre", "code"]


def test_code_is_whole_and_uncoloured_once_the_time_for_colouring_is_spent(monkeypatch):
    monkeypatch.setattr("llamaserve.page.markdown.budget._DECORATING_SECONDS", 0)
    assert html("```python\nif a < b: ...\n```") == '<pre data-label="python"><code>if a &lt; b: ...\n</code></pre>\n'


def test_a_column_is_aligned_by_class():
    assert ("th", {"class": "right"}) in tags("| a |\n|--:|")


@pytest.mark.parametrize("step", [1, 2, 7, 40])
def test_rendering_in_pieces_equals_rendering_the_whole(step):
    settled, open_text = "", ""
    for start in range(0, len(DOCUMENT), step):
        rendering = render(open_text + DOCUMENT[start : start + step])
        settled, open_text = settled + rendering.settled, rendering.open_text
    assert settled + rendering.open == html(DOCUMENT)
    assert open_text == "The end.\n"


@pytest.mark.parametrize(
    ("text", "display"),
    [
        ("so $x^2$.", "inline"),
        (r"so \( x^2 \)", "inline"),
        ("so $$x^2$$ then", "block"),
        ("so\n\\[\nx^2\n- 1\n\\]\nthen", "block"),
        ("1. so\n   $$\n   x^2\n   =\n   1\n   $$", "block"),
        (r"$$\begin{aligned} a &= x^2 \\[2pt] &= b \end{aligned}$$", "block"),
    ],
)
def test_maths_becomes_mathml(text, display):
    assert ("math", {"display": display}) in tags(text)
    assert "<msup><mi>x</mi><mn>2</mn></msup>" in html(text)
    assert "&amp;" not in html(text)


@pytest.mark.parametrize("text", ["$5 or $6", "$5-$6", "US$5 and CA$", "$HOME/$USER", "`$x$`", "$a and `b$`", "$$x"])
def test_other_dollars_stay(text):
    assert html(text).count("$") == text.count("$")
    assert "<math" not in html(text)


@pytest.mark.parametrize("tex", [r"\left( x \right", r"\newcommand{\a}{\a\a}\a", "{" * 900 + "x" + "}" * 900])
def test_tex_that_cannot_be_converted_is_shown_as_written(tex):
    assert html(f"$${tex}$$") == f'<code class="tex">$${tex}$$</code>'


def test_text_inside_maths_stays_text():
    assert "<mtext>&lt;b&gt;</mtext>" in html(r"$\text{<b>}$")


def test_a_functions_name_stands_apart():
    assert '<mi>n</mi><mo lspace="0.17em" rspace="0.17em">log</mo><mi>n</mi>' in html(r"$n \log n$")

import llguidance
import pytest

from llamaserve.core.errors import InvalidRequest
from llamaserve.llama.sampling.gbnf import to_lark


def accepts(gbnf, text):
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), to_lark(gbnf, lambda _: None), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "x" unused?'], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= ("ab" | "a") "bc"', "abc", "ac"),
        ('root ::= start Start\nstart ::= "a"\nStart ::= "b"', "ab", "aa"),
        ('root ::= a-b a_b # a note\r\na-b ::= "#"\r\na_b ::= | "2"', "#", "2"),
        ('root ::= (\n "a" |\n "b"\n){2,3} "c"{ 1, }', "abcc", "ac"),
        (r'root ::= [^"\]\x41-\x43] [a-] "\u00e9\"\n/" . ""', 'D-é"\n/月', 'A-é"\n/月'),
        ('root ::= root "a" | "b"', "baa", "ab"),
        ('root ::= "a"*? "b"{0}', "aa", "b"),
        ('root ::= "<" [<>]+ "!"', "<>!", "<!"),
    ],
)
def test_a_grammar_means_what_it_does_to_llama_cpp(gbnf, good, bad, recursion):
    assert accepts(gbnf + recursion, good) and not accepts(gbnf + recursion, bad)


@pytest.mark.parametrize(
    ("gbnf", "named"),
    [
        ('start ::= "a"', "'root'"),
        ("root ::= word", "'word'"),
        ('root ::= "a', "never closed"),
        ('root ::= ("a"', "parentheses"),
        ("root ::= <lost>", "<lost>"),
        ("hello", "::="),
    ],
)
def test_a_mistake_is_named(gbnf, named):
    with pytest.raises(InvalidRequest, match=named):
        to_lark(gbnf, lambda _: None)

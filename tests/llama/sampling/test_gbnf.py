import itertools

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamaserve.core.errors import InvalidRequest
from llamaserve.llama.sampling.gbnf import to_lark
from tests.support.properties import damaged, seeded

BYTES = llguidance.LLTokenizer("byte")


def compiled(gbnf):
    return llguidance.LLMatcher(BYTES, to_lark(gbnf, lambda _: None), log_level=0)


def accepts(gbnf, text):
    matcher = compiled(gbnf)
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
        (r'root ::= [^\ud800-\udfff"] [\u0080-\U7FFFFFFF] "\ud800"?', "a月", "aa"),
        ('root ::= "a"{00} "b"{,02}', "bb", "ab"),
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
        ('root ::= "a"{}', "no count"),
        ('root ::= "a"{3,1}', "larger count first"),
        ("root ::= [z-a]", "'z-a' runs backwards"),
        ('root ::= ("a") ::= "b"', "where a rule's name belongs"),
    ],
)
def test_a_mistake_is_named(gbnf, named):
    with pytest.raises(InvalidRequest, match=named):
        to_lark(gbnf, lambda _: None)


LETTERS, LONGEST, RULES = 'ab"é', 3, ("root", "x-1", "X")
TEXTS = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product(LETTERS, repeat=size)]
# Each spelling, with the texts that it matches.
ATOMS = {
    '"a"': ["a"],
    '"b"': ["b"],
    '"ab"': ["ab"],
    '""': [""],
    r'"\"\u00e9"': ['"é'],
    "[a-b]": "ab",
    r"[^\x61]": 'b"é',
    '["é-]': '"é',
    "[^\\x00-\\U0010FFFF]": [],
    ".": LETTERS,
}
REPEATS = {"?": (0, 1), "*": (0, 9), "+": (1, 9), "{2}": (2, 2), "{0}": (0, 0), "{0,2}": (0, 2), "{ 2, }": (2, 9)}
expressions = st.recursive(
    st.sampled_from([*ATOMS, *RULES]),
    lambda inner: (
        st.tuples(st.sampled_from([" ", " | ", " # or\n | "]), st.lists(inner, max_size=3))
        | st.tuples(st.sampled_from(list(REPEATS)), st.lists(inner, min_size=1, max_size=1))
    ),
    max_leaves=6,
)
grammars = st.fixed_dictionaries(dict.fromkeys(RULES, expressions))


def spelled(expression):
    if isinstance(expression, str):
        return expression
    operator, parts = expression
    return spelled(parts[0]) + operator if operator in REPEATS else f"({operator.join(map(spelled, parts))})"


def as_gbnf(grammar):
    return "\n".join(f"{name} ::= {spelled(body)}" for name, body in grammar.items())


def language(expression, known):
    """The short texts that it matches, given those that each rule is known to match."""
    if isinstance(expression, str):
        return set(ATOMS.get(expression, known.get(expression)))
    operator, parts = expression[0], [language(part, known) for part in expression[1]]
    if "|" in operator and parts:
        return set().union(*parts)
    least, most = REPEATS.get(operator, (len(parts), len(parts)))
    steps = list(itertools.accumulate(parts * most if operator in REPEATS else parts, joined, initial={""}))
    return set().union(*steps[least:])


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def is_whole(matcher, tokens):
    """`consume_tokens` would spend most of the test's time on wording its refusals."""
    return not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@seeded(150)
@given(grammars)
def test_any_grammar_accepts_just_its_own_language(grammar):
    known = dict.fromkeys(RULES, frozenset())
    while known != (known := {name: language(body, known) for name, body in grammar.items()}):
        pass
    matcher = compiled(as_gbnf(grammar))
    assert not (known["root"] and matcher.is_error()), matcher.get_error()
    assert {text for text in TEXTS if is_whole(matcher.deep_copy(), list(text.encode()))} == known["root"]


@seeded(150)
@given(grammars, st.data())
def test_a_damaged_grammar_compiles_or_is_refused_in_its_own_terms(grammar, data):
    fragments = [
        "::=",
        "{3,1}",
        "{}",
        "{,}",
        "{1,2,3}",
        "{٣}",
        "[b-a]",
        r"\ud800",
        r"\U99999999",
        *'()[]{}<>!"\\|*#\n\0^',
    ]
    try:
        matcher = compiled(data.draw(damaged(as_gbnf(grammar), fragments)))
    except InvalidRequest as error:
        assert error.param == "grammar"
    else:
        assert not matcher.is_error(), matcher.get_error()

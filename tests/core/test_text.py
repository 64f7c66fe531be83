from llamaserve.core.text import one_line, printable


def test_what_a_terminal_would_obey_is_spelled_out():
    assert printable("\x1b]0;title\x07\r\x9b\u202e\ud800\0") == r"\x1b]0;title\x07\r\x9b\u202e\ud800\x00"


def test_ordinary_text_is_left_alone():
    text = "a\tb\n月 👩\u200d🚀 \\x1b"
    assert printable(text) == text


def test_one_line_has_no_newline():
    assert one_line("a\nb\u2028c") == r"a\nb\u2028c"

"""Grammars and regexes as people write them."""

import random

import pytest

from languages import THINK, Language
from vllm.logits_specs import LogitsSpecError

JSON_IN_LARK = r"""
?start: value
?value: "[" [_list{value, ","}] "]" | ESCAPED_STRING | SIGNED_NUMBER -> number
_list{item, between}: item (between item)*
COMMENT.2: /#[^\n]*/
%import common (ESCAPED_STRING, SIGNED_NUMBER, WS, C_COMMENT)
%ignore WS
%ignore COMMENT
%ignore C_COMMENT
"""
SUMS_IN_GBNF = r"""
# A comment first.
root ::= num ([-+] num)
       | "(" root ")" ws
num  ::= [0-9]{1,3} | "\u03c0" | "[" [^\]\n]* "]"
ws   ::= ([ \t] ws)?
"""
CASES = {
    "GBNF": (SUMS_IN_GBNF, ["1+π", "([a]-12)" + " " * 3000], ["1", "1234+1"]),
    "a count": (
        'start: "x"~2..3 "y"{2,}',
        ["xxyy", "xxxyyy"],
        ["xyy", "xxy", "xxxxyy"],
    ),
    "ignored text": (
        JSON_IN_LARK,
        [' [1, "a\\"" ] ', "[1 # one\n, /* * */ 2e3]"],
        ["[1 # ]", '"a"b"', "[1 2]", "/* */ */ 1"],
    ),
    "free text": (
        'start: "<note>" /.+/ "</note>" ("up" | "down")',
        ["<note>a</note>up", "<note>a</note>b</note>down"],
        ["<note></note>up", "<note>a</note>"],
    ),
    "free text in a recursion": (
        'start: "<a>" /.+/ "</a>" | "(" start start ")"',
        ["(<a>x)</a><a>y</a>)"],
        ["(<a>x</a>)"],
    ),
    "free text between recursions": (
        'start: part+\npart: TEXT | "{" start "}"\nTEXT: /[^{}]+/',
        ["a " * 2000 + "{b{c}}{d}e", "{a}"],
        ["", "a{}"],
    ),
    "many words": (
        'start: w+\n%ignore " "\nw: ' + " | ".join(f'"w{n}"' for n in range(1000)),
        ["w1 w999"],
        ["w1000"],
    ),
    "other escapes": (r'start: /\x{2e}\u{e9}/ "\ud83d\ude00"', [".é😀"], ["aé😀"]),
    "a keyword before a name": (
        'start: "if" NAME | NAME\nNAME: /[a-z]+/\n%ignore " "',
        ["if x", "ifx"],
        ["a b"],
    ),
    "free text before a schema": (
        (
            'start: "<t>" /.*/ "</t>" %json {\n'
            '"oneOf": [{"type": "integer"}, {"minimum": 2}]}'
        ),
        ["<t>a</t>1", "<t></t>[ 1 ]"],
        ["<t>a</t>3", "<t>a</t>b</t>1"],
    ),
    "anchors on the whole": ("start: A | /^b$/\nA: /(?!aa)a+/", ["a", "b"], ["aa"]),
    "llguidance's own dialect": (
        'start: text "!"\ntext[lazy]: /.*;/',
        ["a;!"],
        ["a;b;!"],
    ),
}


@pytest.mark.parametrize(("grammar", "valid", "invalid"), CASES.values(), ids=CASES)
def test_cases(grammar, valid, invalid):
    language = Language("grammar", grammar)
    assert [text for text in valid + invalid if text in language] == valid
    for seed in range(5):
        text = language.draw(random.Random(seed), "".join(valid)[:40], longest=60)
        assert text is None or text in language


@pytest.mark.parametrize("grammar", ['start: "a"', 'root ::= "a"', '# A\nroot ::= "a"'])
def test_a_byte_order_mark(grammar):
    language = Language("grammar", "\ufeff" + grammar)
    assert "a" in language and "\ufeffa" not in language


def test_a_keyword_with_spaces_leaves_the_other_terminals_whole():
    """Split into characters, they would be slow, and could run together."""
    language = Language(
        "grammar",
        'start: NAME (JOIN NAME)* ("where"i NAME | "outer"i)? | "(" start ")"\n'
        'JOIN: /(left +)?(outer +)?join/i\nNAME: /[a-z]+/\n%ignore " "',
    )
    for text in ["a left  outer join b", "(left JOIN left where a)", "left outer"]:
        assert text in language
    assert "a left b" not in language and "awhere b" not in language


@pytest.mark.parametrize("grammar", ['start: <think> "a"', 'root ::= <think> "a"'])
def test_a_token_by_name(grammar):
    language = Language("grammar", grammar)
    assert [THINK, ord("a")] in language and "<think>a" not in language


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("grammar", 'start: a\na: "x" b', "at line 2, in a: b is not defined"),
        ("grammar", 'start: "a" (', "line 1"),
        ("grammar", 'start: "a" start', "no text matches"),
        ("grammar", 'start: /b(?!c)/ "c"', "at line 1.*look-ahead"),
        ("grammar", "%import .secret.X\nstart: X", "Paste its rules in"),
        ("grammar", 'start: %json {"type": "integer"} "1"', "Put a character between"),
        ("grammar", 'start: %json {"maximum": NaN}', "must be finite"),
        ("grammar", "start: %json " + '{"not":' * 70 + "{}" + "}" * 70, "deeper than"),
        ("grammar", 'start: t{"a"}\nt{x}: x | t{p{x}}\np{x}: x', "without end"),
        (
            "grammar",
            'root ::= a\na ::= "x" b',
            "at line 2, column 11: b is not defined",
        ),
        ("grammar", 'root ::= ("a"', "at line 1.*open quote or bracket"),
        ("grammar", "root ::= root", "no text matches"),
        ("regex", r"(a)b\1", "back-reference at position 4"),
        ("regex", "a(?<!b)", "look-behind at position 1"),
        ("regex", "a++", "possessive repeat at position 1"),
        ("regex", "[[:alpha:]]", "at position 1 is no class in Python"),
        ("regex", "ab(c", "unterminated subpattern at position 2"),
    ],
)
def test_a_refusal_has_the_place(kind, text, message):
    with pytest.raises(LogitsSpecError, match=message):
        Language(kind, text)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        ('{"k": "[a-c]"}', '{"k": "b"}', '{"k": "d"}'),
        (r"^(?i)[\w-.]+", "A-.", "a+"),
        (r"\D", "a", "٣"),
        ("\ufeffa", "\ufeffa", "a"),
        ("(?i)ſ", "S", "t"),
        (r"(?x) a \  b  # spaced", "a b", "ab"),
        (r"(?=.*\d)\w{3}", "a1b", "abc"),
        (r"\p{Greek}\x{41}\z", "πA", "pA"),
    ],
)
def test_regex(pattern, valid, invalid):
    language = Language("regex", pattern)
    assert valid in language and invalid not in language

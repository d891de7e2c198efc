"""What a compiled constraint allows, asked byte by byte."""

import random

from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.masks.unique_matcher import UniqueMatcher
from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

EOS, THINK = 256, 257
_TEXTS = [*(bytes([byte]) for byte in range(256)), b"", b""]
_COMPILER = Compiler(TokenTable(_TEXTS, [EOS], {"<think>": THINK}))
_PUNCTUATION = list(b'"]},:')
_LOOP = 240


class Language:
    def __init__(self, kind, text, **options):
        constraint = Constraint("llguidance", kind, text, **options)
        self._grammar = _COMPILER.compile(constraint)
        self._compiled = self._grammar.lexer.start

    def _begin(self):
        if self._grammar.repeats:
            return UniqueMatcher(self._grammar)
        return self._compiled.deep_copy()

    def __contains__(self, text):
        matcher = self._begin()
        ids = list(text.encode()) if isinstance(text, str) else text
        is_allowed = _consume(matcher, ids) == len(ids)
        assert not matcher.is_error(), matcher.get_error()
        return is_allowed and matcher.is_accepting()

    def draw(self, rng, liked="", longest=400):
        """A text, by the masks alone. None if it grows too long. It must not stick."""
        matcher, output = self._begin(), bytearray()
        while len(output) < longest:
            allowed = _allowed(matcher, output)
            if EOS in allowed and (len(allowed) == 1 or rng.random() < 0.3):
                return output.decode()
            wanted = rng.choice([_PUNCTUATION, liked.encode(), liked.encode(), ()])
            choices = [i for i in wanted if i in allowed] or sorted(allowed - {EOS})
            output.append(rng.choice(choices))
            assert matcher.try_consume_tokens([output[-1]]), matcher.get_error()
        return None

    def can_end_after(self, text, alphabet):
        """Whether a random walk finds an end, if the text is allowed as a beginning."""
        begun, rng = self._compiled.deep_copy(), random.Random(0)
        if not all(begun.try_consume_tokens([i]) for i in text.encode()):
            return True
        for _ in range(3000):
            matcher = begun.deep_copy()
            for _ in range(80):
                if matcher.is_accepting():
                    return True
                allowed = [i for i in alphabet.encode() if matcher.validate_tokens([i])]
                if not allowed:
                    return False
                matcher.consume_token(rng.choice(allowed))
        return False

    def preferring(self, liked, longest):
        """The text of a model that takes the first allowed of `liked`, or else ends.

        Once it is in a loop, it stays there for as long as it may.
        """
        matcher, output = self._compiled.deep_copy(), bytearray()
        order = [*liked.encode(), EOS, *_PUNCTUATION, *b"Z@", *range(256)]
        while True:
            allowed = _allowed(matcher, output)
            if (token := next(i for i in order if i in allowed)) == EOS:
                return output.decode()
            output.append(token)
            assert matcher.consume_token(token), matcher.get_error()
            if len(loop := output[-_LOOP:]) == _LOOP and output.endswith(2 * loop):
                more = loop * (longest // _LOOP)
                output += more[: _consume(matcher, more)]
            assert len(output) <= longest, f"It does not end: {bytes(output[:60])}"


def _consume(matcher, ids):
    """How many of the ids the matcher takes."""
    for count, i in enumerate(ids):
        if count % 500 == 499:  # Each mask renews the work that the lexer may do.
            matcher.compute_bitmask()
        if not matcher.try_consume_tokens([i]):
            return count
    return len(ids)


def _allowed(matcher, output):
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    assert not matcher.is_error(), (bytes(output), matcher.get_error())
    return {i for i in range(EOS + 1) if bits >> i & 1}

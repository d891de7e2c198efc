# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Patterns for JSON Schema's formats and pydantic's UUIDs. Others are only annotations.

Only the common forms are generated: ASCII mail addresses, host names of up to 12
labels, no leap seconds, and for `regex` a plain subset. Every part has a bound, so
that the string ends. A listed value need not keep it, nor a string that other keywords
make longer. Beside a `pattern` with a repeat, or a negation, only short parts keep it.
Beside a `maxLength`, that bounds the long parts.
"""

import re
from typing import NamedTuple


class Format(NamedTuple):
    narrow: str
    """A pattern of strings that all have the format.

    A `~` in a count, as in `{1,~9}`, marks an open part: the bound is not the format's,
    but makes a generated string end.
    """
    wide: str = r"[\s\S]*"
    """A pattern of all strings that some validator might accept for the format."""

    def pattern(self, is_wide: bool, bounds_up_to: int = 0) -> str:
        """The wide or the narrow pattern. Open parts with higher bounds have none."""
        source = _OPEN_BOUND.sub(
            lambda bound: bound[1] if int(bound[1]) <= bounds_up_to else "",
            self.wide if is_wide else self.narrow,
        )
        return f"(?a:{source})"


_OPEN_BOUND = re.compile(r"(?<=,)~(\d+)(?=\})")
_DIGITS = r"\d{1,~20}"
SHORT_PART, LONG_PART = 63, 65_536
"""The bounds of an open part such as a scheme, and of one such as a path."""
_SHORT, _LONG = (f"{{0,~{bound}}}" for bound in (SHORT_PART, LONG_PART))
_NOT_TOO_LONG = rf"(?=[\s\S]{_LONG}\Z)"
"""Bounds a whole format, where the counts of its nested parts would multiply."""

# RFC 3339, from the year 1 on and without leap seconds.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.{_DIGITS})?(?:[Zz]|[+-]{_CLOCK})"
_HOURS = f"T{_DIGITS}(?:H(?:{_DIGITS}M(?:{_DIGITS}S)?)?|M(?:{_DIGITS}S)?|S)"
_DAYS = f"{_DIGITS}(?:Y(?:{_DIGITS}M(?:{_DIGITS}D)?)?|M(?:{_DIGITS}D)?|D)"

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,~11}}"
_PLAIN_LABEL = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,20}"
_IN_A_MAILBOX = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
_EMAIL = rf"{_IN_A_MAILBOX}(?:\.?{_IN_A_MAILBOX}){_SHORT}@(?:{_HOST}|\[{_IPV4}\])"


def _host_name() -> str:
    """A pattern of host names within 253 characters: few long labels, or more short."""
    forms = []
    for count, length in ((3, 63), (6, 41), (12, 20)):
        label = _LABEL.replace("61", str(length - 2))
        forms.append(rf"{label}(?:\.{label}){{0,{count - 1}}}")
    return "|".join(forms)


def _ipv6() -> str:
    """A pattern of eight groups. `::` counts as one or more, and IPv4 as two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        left = f"(?:{group}:){{{before}}}:" if before else "::"
        forms.append(left)
        if before < 7:
            forms.append(f"{left}(?:{group}:){{0,{6 - before}}}{group}")
        if before < 6:
            forms.append(f"{left}(?:{group}:){{0,{5 - before}}}{_IPV4}")
    return f"(?:{'|'.join(forms)})"


def _uri(is_reference: bool, letters: str = "") -> str:
    """A pattern of RFC 3986's URIs, or with more `letters` of RFC 3987's IRIs."""

    def char(others: str) -> str:
        return f"(?:[A-Za-z0-9{letters}._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"

    user = f"{char(':')}{{0,~255}}@"
    host = rf"(?:\[{_ipv6()}\]|{char('')}{{0,~255}})(?::\d{{0,~10}})?"
    path, query = char(":@/") + _LONG, char(":@/?") + _LONG
    rooted = f"//(?:{user})?{host}(?:/{path})?|/(?:{char(':@')}{path})?"
    form = f"[A-Za-z][A-Za-z0-9+.-]{_SHORT}:(?:{rooted}|{char(':@')}{path})?"
    if is_reference:
        form = f"(?:{form}|{rooted}|{char('@')}{{1,~{LONG_PART}}}(?:/{path})?)?"
    return rf"{form}(?:\?{query})?(?:#{query})?"


def _uuid(version: int) -> Format:
    """The format of RFC 9562's UUIDs of one version."""
    middle = f"{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}"
    return Format(
        f"{_HEX}{{8}}-{middle}-{_HEX}{{12}}",
        rf"(?:urn:)?(?:uuid:)?\{{*(?:-*\w){{12}}-*{version}[\w}}-]{{19,}}",
    )


def _regex() -> str:
    """A pattern of regexes that Python and JavaScript both take, two groups deep."""
    escape = r"\\[dDwWsSnrt^$.*+?()[\]{}|\\/-]"
    member = rf"(?:a-z|A-Z|a-f|A-F|0-9|1-9|[^][\\^&|~\x00-\x1f-]|{escape})"
    atom = rf"[^][\\^$*+?(){{}}|\x00-\x1f]|{escape}|\[\^?{member}+-?\]"
    ordered = "|".join(rf"{digit},(?:[{digit}-9]|[1-9]\d\d?)?" for digit in range(10))
    count = rf"(?:[*+?]|\{{(?:\d{{1,3}}|{ordered})\}})\??"
    pattern = rf"(?:(?:{atom})(?:{count})?|[|^$])*"
    for _ in range(2):
        pattern = rf"(?:(?:{atom}|\((?:\?:)?{pattern}\))(?:{count})?|[|^$])*"
    return pattern


_LETTERS = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_POINTER = f"(?:/(?:[^~]|~[01]){_LONG})?"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,3}|\*)?"
_WITH_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:[\s\S]*"

FORMATS = {
    "date": Format(_DATE, r"\d{4}-\d\d-\d\d"),
    "time": Format(_TIME, r"\d\d?:\d\d?:[\s\S]*"),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", r"\d{4}-\d\d-\d\d[Tt ][\s\S]*"),
    "duration": Format(
        rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_DIGITS}W)", r"[+-]?P[\s\S]*"
    ),
    "email": Format(_EMAIL, r"[\s\S]*@[\s\S]*"),
    "idn-email": Format(_EMAIL, r"[\s\S]*@[\s\S]*"),
    "hostname": Format(_host_name(), r"[\w.-]+"),
    "idn-hostname": Format(rf"{_PLAIN_LABEL}(?:\.{_PLAIN_LABEL}){{0,5}}", "[^ /:@]+"),
    "ipv4": Format(_IPV4, r"\d+(?:\.\d+){3}"),
    "ipv6": Format(_ipv6(), r"[\dA-Fa-f]*:[\s\S]*"),
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", r"[\w:{}-]{32,}"),
    "uri": Format(_uri(False), _WITH_SCHEME),
    "iri": Format(_uri(False, _LETTERS), _WITH_SCHEME),
    "uri-reference": Format(_uri(True)),
    "iri-reference": Format(_uri(True, _LETTERS)),
    "uri-template": Format(
        rf"{_NOT_TOO_LONG}(?:[\w!#$&()*+,./:;=?@[\]~-]|%{_HEX}{{2}}"
        rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
    ),
    "json-pointer": Format(_POINTER, _POINTER),
    "relative-json-pointer": Format(
        rf"(?:0|[1-9]\d{{0,~19}})(?:#|{_POINTER})", r"\d[\s\S]*"
    ),
    "regex": Format(_NOT_TOO_LONG + _regex()),
}
FORMATS |= {"host-name": FORMATS["hostname"], "ip-address": FORMATS["ipv4"]}  # Draft 3.
FORMATS |= {f"uuid{version}": _uuid(version) for version in range(1, 9)}

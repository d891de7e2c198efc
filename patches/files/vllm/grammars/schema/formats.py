# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Patterns for the formats that JSON Schema defines. Any other is only an annotation.

Only the common forms are generated: ASCII mail addresses, host names of up to 12
labels, no leap seconds, and for `regex` a plain subset.
"""

from typing import NamedTuple


class Format(NamedTuple):
    narrow: str
    """A pattern of strings that all have the format."""
    wide: str = r"[\s\S]*"
    """A pattern of all strings that some validator might accept for the format."""

    def pattern(self, is_wide: bool) -> str:
        return f"(?a:{self.wide if is_wide else self.narrow})"


# RFC 3339, from the year 1 on and without leap seconds.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_PLAIN_LABEL = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,20}"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOST}|\[{_IPV4}\])"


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

    host = rf"(?:\[{_ipv6()}\]|{char('')}*)"
    rest = f"(?:/{char(':@')}*)*"
    rooted = rf"//(?:{char(':')}*@)?{host}(?::\d*)?{rest}|/(?:{char(':@')}+{rest})?"
    form = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{rooted}|{char(':@')}+{rest})?"
    if is_reference:
        form = f"(?:{form}|{rooted}|{char('@')}+{rest})?"
    return rf"{form}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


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
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,3}|\*)?"
_WITH_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:[\s\S]*"

FORMATS = {
    "date": Format(_DATE, r"\d{4}-\d\d-\d\d"),
    "time": Format(_TIME, r"\d\d?:\d\d?:[\s\S]*"),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", r"\d{4}-\d\d-\d\d[Tt ][\s\S]*"),
    "duration": Format(rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)", r"[+-]?P[\s\S]*"),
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
        rf"(?:[\w!#$&()*+,./:;=?@[\]~-]|%{_HEX}{{2}}"
        rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
    ),
    "json-pointer": Format(_POINTER, _POINTER),
    "relative-json-pointer": Format(rf"(?:0|[1-9]\d*)(?:#|{_POINTER})", r"\d[\s\S]*"),
    "regex": Format(_regex()),
}
FORMATS |= {"host-name": FORMATS["hostname"], "ip-address": FORMATS["ipv4"]}  # Draft 3.

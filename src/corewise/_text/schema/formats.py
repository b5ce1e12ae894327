"""A regular expression for each string format. Where validators disagree, it takes only what all accept."""

_HEX = "[0-9a-fA-F]"

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"  # 04 to 96
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURFOLD}|{_FOURFOLD}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"  # no leap seconds


def _units(first: str, second: str, third: str) -> str:
    """RFC 3339 lets a duration skip no unit between two that it has."""
    a, b, c = (f"[0-9]{{1,9}}{unit}" for unit in (first, second, third))
    return f"({a}({b}({c})?)?|{b}({c})?|{c})"


_DURATION = f"P({_units(*'YMD')}(T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]{{1,9}}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _hextets(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_IPV6_FORMS = [
    f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
    *(f"{_hextets(before)}::{_hextets(7 - before)}" for before in range(8)),
    f"::(ffff:)?{_IPV4}",
]
_IPV6 = f"({'|'.join(_IPV6_FORMS)})"

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_character(others: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_character(':')}*@)?(\[{_IPV6}\]|{_uri_character('')}*)(:[0-9]*)?"
_PATH, _QUERY = _uri_character(":@/") + "*", _uri_character(":@/?") + "*"
_HIERARCHY = f"(//{_AUTHORITY}(/{_PATH})?|/?({_uri_character(':@')}{_PATH})?)"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_HIERARCHY}(\?{_QUERY})?(#{_QUERY})?",
}
MAX_LENGTHS = {"hostname": 253}

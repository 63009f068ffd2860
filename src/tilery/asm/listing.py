"""Files of assembly and of hexadecimal bytes, as editors, llvm-mc and objdump write them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tilery.errors import TileryError

LARGEST_INPUT = 1 << 22

# Whichever starts first wins, so a /* in a string or in a line's comment opens nothing.
_QUOTE_OR_COMMENT = re.compile(r'"[^"\n]*"|(?:;|//|#).*|/\*(?s:.*?)(?P<end>\*/|\Z)')
_COMMENT = re.compile(r"(?=;|//|#)")
_HEADING = re.compile(r"[^:]*:\s+file format \S+|disassembly of section \S+|(?:[0-9a-f]+ )?<.*>:|\.\.\.", re.IGNORECASE)
# objdump's columns on x86: an address and bytes, or only bytes and then a tab.
_PAIRS = r"[0-9a-f]{2}(?: [0-9a-f]{2})*+"
_COLUMNS = re.compile(rf"[0-9a-f]+:\s+({_PAIRS})(?=\s*$|\s+[a-z_]{{3}})|({_PAIRS}) *\t(?=[a-z]{{3}})", re.IGNORECASE)
_LABELS = re.compile(r"(?:[\w.$]+:(?:\s+|$|(?=[a-z_]{3}|\.)))*+", re.IGNORECASE)  # but not c4:e2, or PTX's kind::
# The bytes in a comment of llvm-mc's, or of llvm-objdump's on AMD.
_ENCODING = re.compile(r"encoding: *\[([^\]]{0,400})\]|// *[0-9a-f]{8,16}:((?: [0-9a-f]{8})++)", re.IGNORECASE)
# Directives that change no instruction.
_IGNORED = re.compile(
    r"\.(text|section|globa?l|local|weak|hidden|protected|type|size|file|loc|ident|addrsig\w*|cfi_\w+|(p2|b)?align"
    r"|code64|amdgcn_target|amdhsa_code_object_version|intel_syntax|att_syntax(?!\s+noprefix))\b",
    re.IGNORECASE,
)


class Row(NamedTuple):
    """One line of a file."""

    number: int
    code: str  # without any label or comment
    comment: str
    encoding: str  # the hexadecimal that a tool printed beside the code


def check_size(size: int) -> None:
    if size > LARGEST_INPUT:
        raise TileryError(f"the input is larger than the limit of {LARGEST_INPUT >> 20} MiB; split it")


def rows(text: str) -> Iterator[Row]:
    """The lines that are more than a heading or a comment."""
    check_size(len(text))
    text = _QUOTE_OR_COMMENT.sub(_without_block_comment, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    syntax = ""
    for number, line in enumerate(text.split("\n"), 1):
        before, comment = map(str.strip, (*_COMMENT.split(line, maxsplit=1), "")[:2])
        dumped = _COLUMNS.match(before)
        found = dumped or (_ENCODING.search(comment) if before else _ENCODING.match(comment.lstrip(";# ")))
        if not (before or found) or _HEADING.fullmatch(before):
            continue
        code = _LABELS.sub("", before[dumped.end() if dumped else 0 :].strip(), count=1)
        if directive := _IGNORED.match(code):
            code, syntax = "", directive[1].lower() if directive[1].lower().endswith("syntax") else syntax
        elif code.startswith("."):
            raise TileryError(f"line {number}: Tilery does not follow the directive {code[:40]!a}; remove it")
        elif syntax == "intel_syntax" and "%" in code:
            raise TileryError(f"line {number}: a % means AT&T's order of operands, so under .intel_syntax leave it out")
        yield Row(number, code, comment, (found[1] or found[2] or "") if found else "")


def _without_block_comment(found: re.Match[str]) -> str:
    if found["end"] is None:
        return found[0]
    if not found["end"]:
        number = found.string.count("\n", 0, found.start()) + 1
        raise TileryError(f"line {number}: this /* comment has no */")
    return " " + "\n" * found[0].count("\n")


def hex_bytes(text: str, in_words: bool) -> bytes:
    """The bytes that a listing spells. If `in_words`, groups of eight digits are 32-bit words, as objdump has them."""
    data = bytearray()
    for row in rows(text):
        groups = re.findall(r"[^\s,\[\]]+", (row.encoding or row.code).lower())
        for group in groups:
            digits = group.removeprefix("0x")
            digits = digits.zfill(2) if digits and digits != group else digits
            if len(digits) % 2 or not re.fullmatch(r"[0-9a-f]+", digits):
                raise TileryError(
                    f"line {row.number}: {group[:40]!a} is not bytes in hexadecimal, such as `c4 e2` or `0xc4,0xe2`"
                )
            # Eight bare digits alone on a line are a 4-byte instruction in memory order.
            is_word = in_words and len(digits) == 8 and bool(row.encoding or len(groups) > 1 or digits != group)
            data += bytes.fromhex(digits)[:: -1 if is_word else 1]
    return bytes(data)

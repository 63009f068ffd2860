"""Files of assembly and of hexadecimal bytes, as editors, llvm-mc and objdump write them."""

import re

from tilery.errors import TileryError

LARGEST_INPUT = 1 << 22

_COMMENT = re.compile(r";|//|#")
_LABEL = re.compile(r"\s*[A-Za-z_.$][\w.$]*:(?!\S)")
_HARMLESS = re.compile(r"\.(text|intel_syntax|att_syntax)\b", re.IGNORECASE)
_ENCODING = re.compile(r"encoding: *\[([^\]]{0,400})\]")
_AMD_DUMP = re.compile(r"// *[0-9a-f]{8,16}:((?: [0-9a-f]{8})+)")
_X86_DUMP = re.compile(r"\s*[0-9a-f]+:\s+((?:[0-9a-f]{2}(?: |\t|$))+)")
_DUMP_HEADING = re.compile(r".*:\s+file format .*|disassembly of section .*|[0-9a-f]+ <.*>:")


def check_size(size: int) -> None:
    if size > LARGEST_INPUT:
        raise TileryError(f"the input is larger than the limit of {LARGEST_INPUT >> 20} MiB; split it")


def lines(text: str) -> list[str]:
    check_size(len(text))
    return re.split(r"\r\n?|\n", text.removeprefix("\ufeff").rstrip())


def code(line: str) -> str:
    """A line without its comment and its label. Directives that change nothing here are dropped too."""
    line = _COMMENT.split(line, maxsplit=1)[0]
    line = line[label.end() :] if (label := _LABEL.match(line)) else line
    return "" if _HARMLESS.match(line.strip()) else line.strip()


def hex_bytes(text: str, in_words: bool) -> bytes:
    """The bytes that a listing spells. If `in_words`, groups of eight digits are 32-bit words, as objdump has them."""
    data = bytearray()
    for number, line in enumerate(lines(text), 1):
        line = line.lower()
        if found := _ENCODING.search(line) or _AMD_DUMP.search(line) or _X86_DUMP.match(line):
            line = found[1]
        elif len(line) < 1000 and _DUMP_HEADING.fullmatch(line.strip()):
            continue
        groups = re.findall(r"[^\s,\[\]]+", code(line))
        for group in groups:
            digits = group.removeprefix("0x")
            digits = digits.zfill(2) if digits and digits != group else digits
            if len(digits) % 2 or not re.fullmatch(r"[0-9a-f]+", digits):
                raise TileryError(
                    f"line {number}: {group[:40]!a} is not bytes in hexadecimal, such as `c4 e2` or `0xc4,0xe2`"
                )
            # Eight bare digits alone on a line are a 4-byte instruction in memory order.
            is_word = in_words and len(digits) == 8 and bool(found or len(groups) > 1 or digits != group)
            data += bytes.fromhex(digits)[:: -1 if is_word else 1]
    return bytes(data)

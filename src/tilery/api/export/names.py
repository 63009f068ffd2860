"""Names that are safe in C and C++."""

import ctypes
import re
from collections.abc import Iterable
from contextlib import suppress

from tilery.errors import TileryError

LONGEST = 128
# Keywords of either language, and what compilers and <stdint.h> define.
_RESERVED = re.compile(
    r"alignas|alignof|and(_eq)?|asm|auto|bitand|bitor|bool|break|case|catch|char|class|co_(await|return|yield)|compl"
    r"|concept|const(eval|expr|init)?|(const|dynamic|reinterpret|static)_cast|continue|decltype|default|delete|do"
    r"|double|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new"
    r"|noexcept|not(_eq)?|nullptr|operator|or(_eq)?|private|protected|public|register|requires|restrict|return|short"
    r"|signed|sizeof|static(_assert)?|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename"
    r"|typeof(_unqual)?|union|unsigned|using|virtual|void|volatile|while|xor(_eq)?|linux|unix|NULL|std|main"
    r"|(u?int|char|wchar|size|ptrdiff)\w*_t|(U?INT|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)\w*_(MAX|MIN|WIDTH|C)|_[_A-Z]\w*"
)


def require_identifier(name: object) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) <= LONGEST):
        raise TileryError(
            f"{str(name)[:LONGEST]!r} is no C identifier; "
            f"use up to {LONGEST} ASCII letters, digits and underscores, and no digit first"
        )
    if _RESERVED.fullmatch(name):
        raise TileryError(f"{name!r} is reserved in C or C++; name it {name.strip('_').lower()}_kernel, for example")


def require_free_symbol(name: str) -> None:
    """The linker would silently put a function called `malloc` or `exp` in the place of the C library's."""
    with suppress(ValueError):
        ctypes.c_char.in_dll(ctypes.CDLL("libm.so.6"), name)  # which brings libc
        raise TileryError(f"{name!r} is a name in the C library; name it {name}_kernel, for example")


def parameter_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Python's names where C can have them, and else ones like them."""
    used, chosen = set(taken), []
    for name in names:
        name = re.sub(r"\W", "_", name, flags=re.ASCII).strip("_") or "argument"
        name = name if name.isidentifier() else f"argument{name}"
        while name in used or _RESERVED.fullmatch(name):
            name += "_"
        used.add(name)
        chosen.append(name)
    return chosen

"""Tells from a shared library's symbols whether it can read what Python would not see."""

import re
import struct

_DYNAMIC_SYMBOLS = 11  # a type of ELF section
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
# A linker may store one name as the end of another, so these match ends.
_WAYS_OUT = re.compile(
    rb"(open(at|dir)?|stat(at|x)?|access(at)?|readlink(at)?|realpath|scandir|glob|getenv|getcwd"
    rb"|system|fork|exec[lv]p?e?|posix_spawnp?|connect|syscall)(64)?(_2|_chk)?\0"
    rb"|basic_(i?fstream|filebuf)|filesystem"
)
_OTHER_LIBRARY = re.compile(
    rb"\0(?!lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|python3[.\d]*)\.so|ld-linux)[^\0]+\.so[.\d]*(?=\0)"
)


def _symbol_names(path: str) -> bytes:
    with open(path, "rb") as file:
        start, count = struct.unpack("<40xQ12xH2x", file.read(64))
        file.seek(start)
        sections = list(_SECTION.iter_unpack(file.read(count * _SECTION.size)))
        (link,) = (link for kind, _, _, link in sections if kind == _DYNAMIC_SYMBOLS)
        _, offset, size, _ = sections[link]
        file.seek(offset)
        return file.read(size)


def reaches_outside(path: str) -> bool:
    """Whether it can use files, variables, processes or sockets, or links a library that might."""
    try:
        names = _symbol_names(path)
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return True
    return bool(_WAYS_OUT.search(names) or _OTHER_LIBRARY.search(names))

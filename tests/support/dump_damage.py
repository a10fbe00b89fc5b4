"""Random damage to rankscope's own dumps and to archives of them."""

import gzip
import io
import re
import tarfile
import zipfile

import numpy as np

from support.command_line import rankscope_cli
from support.trace_damage import damaged_bytes

_JSON_VALUE = re.compile(rb'": ?(-?\d+|"[^"\\\0]*"|null|true|false|\[[^\[\]{}\0]*\])(?=[,}])')
_ODD_JSON = b'0 -1 1.5 "" "x" [] [[]] [1] {} null true NaN 1e99 -1e99 99999999999999999999'.split()
_ODD_WORDS = (0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_TAR_FORMATS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
_MEMBER_NAMES = ("{}", "job/{}", "../{}", "/{}", "\x1b[2J{}", "é" * 40 + "/{}", "a/./{}")


def write_damaged_dumps(folder, originals, chooser):
    victim = chooser.randrange(len(originals))
    for number, original in enumerate(originals):
        data = _damaged_dump(original, chooser) if number == victim else original
        (folder / f"{number}.rsdump").write_bytes(data)


def _damaged_dump(original, chooser):
    """Most of a dump is zeros that nothing reads, so the damage goes where something stands."""
    data = bytearray(original)
    used = np.flatnonzero(np.frombuffer(original, np.uint8))
    values = [match.span(1) for match in _JSON_VALUE.finditer(original)]
    for _ in range(chooser.randint(1, 12)):
        # The header and the small tables come first, and would seldom be hit otherwise.
        at = int(used[int(len(used) * chooser.random() ** 3)])
        how = chooser.randrange(3)
        if how == 0:
            new = chooser.randbytes(chooser.randint(1, 8))
        elif how == 1:
            size = chooser.choice((4, 8))
            at, new = at - at % size, chooser.choice(_ODD_WORDS).to_bytes(8, "little")[:size]
        else:
            at, end = chooser.choice(values)
            new = chooser.choice([one for one in _ODD_JSON if len(one) <= end - at]).ljust(end - at)
        data[at : at + len(new)] = new
    return data[: int(chooser.choice(used))] if chooser.random() < 0.1 else data


def write_damaged_archive(folder, contents, chooser):
    members = {
        chooser.choice(_MEMBER_NAMES).format(number): content
        for number, content in enumerate(contents)
    }
    data = chooser.choice((_zipped, _tarred))(members, chooser)
    (folder / "archive").write_bytes(data)


def _zipped(members, chooser):
    written = io.BytesIO()
    with zipfile.ZipFile(written, "w", chooser.choice(_ZIP_METHODS)) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, archive.compression)
    data = bytearray(written.getvalue())
    headers = [match.start() for match in re.finditer(rb"PK[\1\3\5]", data)]
    for _ in range(chooser.randrange(4)):
        data[min(chooser.choice(headers) + chooser.randrange(60), len(data) - 1)] = (
            chooser.randrange(256)
        )
    return damaged_bytes(data, chooser) if chooser.random() < 0.3 else data


def _tarred(members, chooser):
    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w", format=chooser.choice(_TAR_FORMATS)) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.linkname = len(content), chooser.choice(list(members))
            member.type = chooser.choice((b"0",) * 8 + (b"1", b"2", b"5", b"6", b"S", b"x", b"L"))
            archive.addfile(member, io.BytesIO(content))
    data = bytearray(written.getvalue())
    headers = [match.start() - 257 for match in re.finditer(b"ustar", data)]
    for at in chooser.choices(headers, k=chooser.randrange(3)):
        data[at + chooser.choice((0, 124, 125, 134, 156, 482, 483))] = chooser.choice(
            b"07-\x80\xff"
        )
        data[at : at + 512] = with_checksum(data[at : at + 512])
    data = gzip.compress(data, 1, mtime=0) if chooser.random() < 0.5 else data
    return damaged_bytes(data, chooser) if chooser.random() < 0.3 else data


def with_checksum(header):
    """With a wrong one, a tar header would be refused before any of it is used."""
    total = sum(header[:148] + b" " * 8 + header[156:])
    return bytes(header[:148] + b"%06o\0 " % total + header[156:])


def use_every_command(folder):
    """Whether the folder was read. A refusal must be one line."""
    replies = [
        rankscope_cli("analyze", folder),
        rankscope_cli("summary", folder),
        rankscope_cli("export", folder, "-o", folder / ".trace.pftrace"),
    ]
    for reply in replies:
        assert reply.status in (0, 1) or (reply.status, reply.stderr.count("\n")) == (2, 1), reply
        assert "\x1b" not in reply.stdout + reply.stderr
    return replies[0].status != 2

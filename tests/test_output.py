"""What the commands write: a failure loses no file."""

import os
import resource
import subprocess
import sys

import pytest

import tilery
from tilery.api.output import write

LINE = "tilezero tmm1"
CODE = bytes.fromhex("c4e27b49c8")


def command(line, **options):
    arguments = [sys.executable, "-B", "-m", "tilery", *line.split(), "--target", "sapphirerapids"]
    return subprocess.run(arguments, input=LINE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    "line",
    [
        "asm -o k.o",
        "explain tdpbssd --svg k.o",
        "compile -m 1 -n 1 -k 1 --emit ir -o k.o",
        "compile -m 9 -n 99 -k 9 --emit c --name k",
    ],
)
def test_a_full_disk_leaves_the_old_files(tmp_path, line):
    old = {"k.h": "old header", "k.o": "old object"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    room = 2000 if "--name" in line else 3  # enough for the header alone
    done = command(line, cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert (done.returncode, done.stderr) == (2, "tilery: cannot write 'k.o': File too large\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == old


def test_a_reader_that_has_gone_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    for line in ("asm", "asm -o /dev/stdout", "explain tdpbssd --matrix A"):
        done = command(line, stdout=writer)
        assert (done.returncode, done.stderr) == (1, "")
    os.close(writer)


def test_a_link_a_mode_and_a_pipe_are_kept(tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real", "link", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write({link: CODE, pipe: CODE})
    assert (real.read_bytes(), real.stat().st_mode & 0o777, os.read(reader, 99)) == (CODE, 0o600, CODE)
    os.close(reader)
    with pytest.raises(tilery.TileryError, match="Is a directory"):
        write({real: b"", tmp_path: b""})
    assert real.read_bytes() == CODE


def test_the_input_is_not_overwritten(shell, tmp_path):
    (tmp_path / "k.s").write_text(LINE)
    code, _, errors = shell(f"asm --target sapphirerapids {tmp_path}/k.s -o {tmp_path}/../{tmp_path.name}/k.s")
    assert (code, (tmp_path / "k.s").read_text()) == (2, LINE)
    assert "is the input" in errors

"""Running a program on a pseudo-terminal."""

import os
import select
import subprocess
from contextlib import suppress

import pytest


def on_terminal(command, env, typed=b"", timeout=120):
    """Everything that it wrote to the screen. `typed` is sent once it has written something."""
    pytest.importorskip("termios", reason="needs a pseudo-terminal")
    ours, theirs = os.openpty()
    shown = b""
    with subprocess.Popen(
        command, env=env, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    ) as child:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end is closed
            while select.select([ours], [], [], timeout)[0]:
                chunk = os.read(ours, 1 << 16)
                if not chunk:
                    break
                if not shown:
                    os.write(ours, typed)
                shown += chunk
        child.kill()
    os.close(ours)
    return shown.decode()

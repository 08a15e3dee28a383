"""Signals that end a command while it writes."""

import os
import signal

import pytest

from regcli.cli.signals import unwind_on_signals
from regcli.io.files import writing

NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2")


@pytest.fixture(autouse=True)
def default_handlers():
    numbers = [getattr(signal, name) for name in NAMES]
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", NAMES)
def test_the_old_file_stays_and_no_other_is_left(tmp_path, name):
    number = getattr(signal, name)
    (tmp_path / "out").write_text("old")
    unwind_on_signals()
    assert callable(signal.getsignal(number))
    with pytest.raises(SystemExit) as stop, writing(tmp_path / "out") as file:
        file.write(b"half")
        signal.raise_signal(number)
    assert (stop.value.code, signal.getsignal(signal.SIGHUP)) == (128 + number, signal.SIG_IGN)
    assert (os.listdir(tmp_path), (tmp_path / "out").read_text()) == (["out"], "old")


def test_a_command_under_nohup_goes_on():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    unwind_on_signals()
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

"""Signals that end a command while it writes."""

import os
import signal

import pytest

from regcli import InputError
from regcli.cli.signals import unwind_on_signals
from regcli.io.files import writing
from regcli.jobs import cluster_worker

NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2")


@pytest.fixture(autouse=True)
def default_handlers():
    numbers = [getattr(signal, name) for name in (*NAMES, "SIGINT")]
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


def test_a_worker_removes_its_half_written_file_before_it_dies(tmp_path, monkeypatch):
    left_at_death = []
    send = signal.raise_signal
    monkeypatch.setattr(
        signal, "raise_signal", lambda _: left_at_death.append(os.listdir(tmp_path))
    )
    cluster_worker.dask_setup(None)
    assert callable(signal.getsignal(signal.SIGHUP))
    with pytest.raises(InputError, match="cannot be written"), writing(tmp_path / "out"):
        send(signal.SIGHUP)
    assert (left_at_death, signal.getsignal(signal.SIGHUP)) == ([[]], signal.SIG_DFL)

"""What all the commands share: help, progress, and ending cleanly."""

import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nonvacuous.progress import Update, display


@pytest.mark.parametrize("name", [[], ["reproduce"], ["certify"], ["predict"], ["verify"]])
def test_help_offers_no_value_to_a_switch(command, name):
    status, printed, _ = command(*name, "--help")
    assert status == 0
    assert "Show this message" in printed
    assert "bool" not in printed.lower()


def test_verify_without_the_data_is_partial(command, folder):
    status, printed, _ = command("verify", folder)
    assert status == 3
    assert "not rechecked" in printed


def test_a_terminal_gets_bars(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with display("[bold]title") as progress:
        progress(Update("SGD", 3, 4, {"error": 0.25, "estimate": 0.777}))
    shown = sys.stderr.getvalue()
    assert all(text in shown for text in ("[bold]title", "━", "75%", "error 0.2500"))
    assert "777" not in shown


def test_a_ctrl_c_that_was_swallowed_still_stops_the_run():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with display("title") as progress:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            progress(Update("SGD", 1, 2, {}))
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_help_does_not_import_jax():
    arguments = [sys.executable, "-X", "importtime", "-m", "nonvacuous", "reproduce", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "T-600" in done.stdout
    assert "typer" in imported
    assert "jax" not in imported


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Error: There is too little memory."),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "Error: There is too little memory."),
        (TypeError("a fault of ours"), "TypeError: a fault of ours"),
    ],
)
def test_an_error_while_verifying_is_no_failed_verification(command, monkeypatch, folder, error, message):
    def fail(*arguments, **options):
        raise error

    # Outside the parsing of a file, any error must pass through. Inside it, only a lack of memory must.
    monkeypatch.setattr("safetensors.numpy.load" if "memory" in message else "nonvacuous.verify", fail)
    status, _, said = command("verify", folder)
    assert (status, message in said) == (2, True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
@pytest.mark.parametrize(
    ("argument", "closed_pipe", "statuses"),
    [
        ("--help", True, (0, 2)),
        ("--version", True, (0,)),
        ("--help", False, (2,)),
        ("--version", False, (2,)),
    ],
)
def test_a_closed_pipe_and_a_full_disk_are_no_failed_verification(argument, closed_pipe, statuses):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "nonvacuous", argument]
        stream = closed if closed_pipe else full
        done = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode in statuses
    assert "Traceback" not in done.stderr
    assert "Exception" not in done.stderr

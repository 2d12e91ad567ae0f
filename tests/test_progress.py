"""The progress bar shows on a terminal only, and only for slow work."""

import io
import sys
import threading

import pytest

from tracer import progress as bars


class Terminal(io.StringIO):
    def __init__(self, awaited=""):
        super().__init__()
        self.awaited, self.seen = awaited, threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.awaited in text:
            self.seen.set()
        return super().write(text)


@pytest.mark.parametrize("total, shown", [(4, "Inner:  75%"), (None, "Inner: 3 [")])
def test_slow_work_shows_a_bar_and_wipes_it(monkeypatch, total, shown):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(shown))
    monkeypatch.setattr(bars, "DELAY_SECONDS", 0)
    with bars.progress("Outer"), bars.progress("Inner", total) as bar:
        bar.update(3)
        assert terminal.seen.wait(30)
    assert terminal.getvalue().endswith(" \r")


def test_quick_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(bars, "DELAY_SECONDS", 600)
    with bars.progress("Quick", 1) as bar:
        bar.update()
    assert terminal.getvalue() == ""


def test_nothing_is_drawn_into_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr(bars, "DELAY_SECONDS", 0)
    threads = threading.active_count()
    with bars.progress("Piped", 1) as bar:
        bar.update()
        assert threading.active_count() == threads
    assert capsys.readouterr().err == ""

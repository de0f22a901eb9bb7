"""A trial compilation of a grammar in a helper process, which can be stopped when its time is up.

A thread inside llguidance cannot be interrupted, and llguidance's limits do not cover all its work: a few hundred
`patternProperties` take minutes under the tightest of them. A compiled grammar cannot leave its process either. So the
server compiles a grammar only after a helper has done so in time.

This file is also the helper's program. It imports nothing of hloserve, so that a helper starts quickly.
"""

import atexit
import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from contextvars import ContextVar

import llguidance

# When the current request's grammars must be compiled, by `time.monotonic`. Without one, nothing is rehearsed.
DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)

_idle: list[subprocess.Popen[bytes]] = []  # At most one for each thread that compiles.


def rehearse(grammar: str) -> None:
    """Raises TimeoutError unless a helper gets through the grammar, valid or not, in time to compile it again."""
    if (deadline := DEADLINE.get()) is None:
        return
    if (seconds := (deadline - time.monotonic()) / 2) <= 0:
        raise TimeoutError
    helper = _take_helper()
    assert helper.stdin
    assert helper.stdout
    with suppress(BrokenPipeError):
        helper.stdin.write(json.dumps([grammar, seconds]).encode() + b"\n")
        helper.stdin.flush()
    if helper.stdout.readline():
        _idle.append(helper)
    elif (status := _close(helper)) == -signal.SIGALRM:
        raise TimeoutError
    else:
        raise ChildProcessError(f"the process that tries grammars ended with status {status}")


def _take_helper() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (helper := _idle.pop()).poll() is not None:
            _close(helper)
        return helper
    # Its own session keeps Ctrl-C from it. It ends when its input does, and so with the server.
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _close(helper: subprocess.Popen[bytes]) -> int:
    helper.communicate()
    return helper.returncode


@atexit.register
def _close_idle() -> None:
    while _idle:
        _close(_idle.pop())


def _serve() -> None:
    # By default the alarm ends a process even inside native code. The server may have passed on other settings.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin.buffer:
        grammar, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        # This leaves out only the work on the vocabulary, which llguidance's limits do bound.
        with suppress(ValueError):
            llguidance.LLMatcher.validate_grammar(grammar)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(flush=True)


if __name__ == "__main__":
    _serve()

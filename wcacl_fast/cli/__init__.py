"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from wcacl_fast.cli.parser import make_parser
from wcacl_fast.errors import Failure, InputError, Interrupted
from wcacl_fast.process import own_the_process
from wcacl_fast.text import printable

__all__ = ["main"]

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks up sys.stderr each time: the progress bar replaces it, to keep lines above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # as under `2>&1 | head`. That nobody listens is no reason to stop
            _discard(2)


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a failed run, 128 + N after signal N."""
    arguments = make_parser().parse_args(argv)
    # These two have to work where only an export's libraries are installed.
    module = "answering" if arguments.command in ("predict", "serve") else "commands"
    commands = import_module(f"wcacl_fast.cli.{module}")
    own_the_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does with what the locale cannot show
    log, handler = logging.getLogger("wcacl_fast"), _StandardError()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except Failure as failure:
        if not failure.reported_by_another_rank:
            print(f"error: {printable(str(failure))}", file=sys.stderr)
        return 2 if isinstance(failure, InputError) else 1
    except Interrupted as interruption:
        return 128 + interruption.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `wcacl predict ... | head`
        _discard(sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in _FULL or error.filename:
            raise
        print(
            f"error: standard output cannot be written ({error.strerror}). Send it elsewhere.",
            file=sys.stderr,
        )
        _discard(sys.stdout.fileno())
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0

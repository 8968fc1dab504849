"""The command line. No module that is imported here imports torch until a command needs it."""

import logging
import signal
import sys
from collections.abc import Sequence

import typer

from deepshap.cli.commands import app
from deepshap.cli.terminal import print_warning
from deepshap.core.errors import DeepShapError, use_flag_spelling


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "error: " if record.levelno >= logging.ERROR else ""
        print_warning(prefix + record.getMessage())


def main() -> None:
    """Run the `deepshap` program."""
    # Job schedulers and torchrun stop a process with SIGTERM, which is handled like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status. A user's error is one line on stderr."""
    logger, handler = logging.getLogger("deepshap"), _TerminalHandler()
    logger.addHandler(handler)
    # A user's script may configure the root logger, which would print each message again.
    was_propagating, logger.propagate = logger.propagate, False
    try:
        with use_flag_spelling():
            return app(list(arguments) or ["--help"], "deepshap", standalone_mode=False) or 0
    except typer.TyperException as error:
        status, message = 2, f"{error.format_message().rstrip('.')}. See --help."
    except DeepShapError as error:
        status, message = 1, str(error)
    except OSError as error:
        status, message = 1, f"{error}. Check the path, its permissions and the free disk space."
    finally:
        logger.removeHandler(handler)
        logger.propagate = was_propagating
    print_warning(f"error: {message}")
    return status

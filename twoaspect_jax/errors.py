"""Mistakes that a user can fix, and how they reach the terminal."""

import errno
import io
import logging
import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

PROBLEMS_SHOWN, NAMED = 10, 5


class UserError(Exception):
    """Its message names the file, the cause and the fix; it is shown without a traceback."""


def abridge(problems: Sequence[str]) -> str:
    """One problem a line, cut short where there are many."""
    lines = list(problems[:PROBLEMS_SHOWN])
    if len(problems) > PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - PROBLEMS_SHOWN:,} more")
    return "\n".join(lines)


def some_of(things: Sequence[object]) -> str:
    """The first few by name, for a sentence, and the rest by their number."""
    rest = f" and {len(things) - NAMED:,} more" if len(things) > NAMED else ""
    return ", ".join(map(str, things[:NAMED])) + rest


def one_line(error: BaseException) -> str:
    """A library's error, short enough to stand in a message."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


@contextmanager
def command_line() -> Iterator[None]:
    """Wraps a program: logs go to standard error, and a user's mistake ends it in one message."""
    logger = logging.getLogger("twoaspect_jax")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Orbax logs a traceback from each of its threads for an error that it raises as well.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        raise SystemExit(141) from None
    except (UserError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        hint = ". Free some space, and run the same command again." if full else ""
        print(f"error: {error}{hint}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt as stop:
        print(stop, file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.propagate = True

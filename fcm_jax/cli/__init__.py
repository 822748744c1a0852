"""The `fcm-jax` command. Each subcommand parses, calls one library function and prints."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from fcm_jax import __version__
from fcm_jax._io.console import discard, printing
from fcm_jax.cli.commands import COMMANDS
from fcm_jax.errors import FcmError, InputError
from fcm_jax.runtime.compilation_cache import keep_compiled_programs


def launch(*leading_arguments: str) -> None:
    """The entry point of a process that is ours alone."""
    keep_compiled_programs()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _silence_orbax_log()
    sys.exit(main([*leading_arguments, *sys.argv[1:]]))


def _silence_orbax_log() -> None:
    """We report a failed save in a line. Orbax would log it too, with a traceback."""
    logging.getLogger().addHandler(handler := logging.StreamHandler())
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: "orbax" not in record.pathname)


def main(arguments: Sequence[str]) -> int:
    """Run a subcommand and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="fcm-jax", description="FCM-ResNet and its baselines in JAX."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subcommands.add_parser(name, help=command.__doc__, add_help=False)
    command = COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        with printing():
            command(arguments[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Such as `| head`. Python would complain again when it flushes at exit.
        discard(sys.stdout)
        return 141
    except (FcmError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0

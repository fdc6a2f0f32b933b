"""Runs a program in which every import of Optax gives gradtx's optimizers.

    python -m gradtx.optax script.py [arguments]
    python -m gradtx.optax -m module [arguments]

The Python processes that the program starts are swapped too.
"""

import os
import subprocess
import sys
from pathlib import Path

# This process has imported JAX already, which would then miss the variables that a script sets at
# its top, such as JAX_PLATFORMS. So the program gets a new one, and is swapped when it needs Optax.
_STARTUP = Path(__file__).with_name("_startup")


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")):
        sys.exit(f"Name a script or a module. Python's own options go first.\n\n{__doc__}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("With -E, -I or -S, call `gradtx.optax.install()` in the program instead.")
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    # Python's own options. The last is the "-m" before "gradtx.optax", or one such as "-um".
    *options, last = sys.orig_argv[1 : -len(arguments) - 1] or ["-m"]
    options += [last[:-1]] if last.endswith("m") and last != "-m" else []
    command = [sys.executable, *options, *arguments]
    if os.name == "nt":  # There, `execv` would return to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main(sys.argv[1:])

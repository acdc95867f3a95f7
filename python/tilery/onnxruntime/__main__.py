"""Runs a program written for ONNX Runtime on Tilery."""

import runpy
import sys
from pathlib import Path

from . import install

USAGE = "usage: python -m tilery.onnxruntime (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main() -> None:
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            install()
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if Path(script).exists():
            sys.path[0] = str(Path(script).resolve().parent)
            install()
            sys.argv = [script, *arguments]
            runpy.run_path(script, run_name="__main__")
        case ["-h" | "--help"]:
            print(f"{__doc__}\n{USAGE}")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f"error: cannot find {script}\n{USAGE}")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()

"""Installs opserve for CUDA into this Python: python tools/install_cuda.py [EXTRA...]

ONNX Runtime's CPU and GPU wheels install into the same folder, and an extra cannot remove a dependency. So this script
installs opserve as usual, and then swaps the CPU wheel for the GPU wheel. The swap comes last, since other packages
depend on the CPU wheel too.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def pip_commands(extras: list[str]) -> list[list[str]]:
    install = ["install", "--constraint", str(ROOT / "constraints.txt")]
    return [
        [*install, f"{ROOT}[{','.join(['cuda', *extras])}]"],
        ["uninstall", "--quiet", "--yes", "onnxruntime", "onnxruntime-gpu"],
        [*install, "onnxruntime-gpu[cuda,cudnn]"],
    ]


def main() -> None:
    for command in pip_commands(sys.argv[1:]):
        done = subprocess.run([sys.executable, "-m", "pip", "--quiet", *command], check=False)
        if done.returncode != 0:
            raise SystemExit(done.returncode)


if __name__ == "__main__":
    main()

"""An environment for each peer. All see this one's packages behind their own, so all run on the same torch."""

import os
import site
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / ".venv-peers"
PEERS = {
    "accelerate": ["accelerate==1.16.*"],
    "fabric": ["lightning-fabric==2.6.*"],
    "deepspeed": ["deepspeed==0.20.*", "ninja"],
    "nvflare": ["nvflare==2.9.*"],
    "flower": ["flwr==1.42.*"],
    "trl": ["trl==1.20.*"],
    "liger": ["liger-kernel==0.8.*"],
}


def python_of(peer):
    """It is installed at first use."""
    folder = FOLDER / peer
    python, done = folder / "bin/python", folder / "installed"
    if not done.exists():
        print(f"Installing {PEERS[peer][0]} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "main.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
        # pip complains of what Oarlock's own extras would want there, which the peer does not use.
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*install, *PEERS[peer]], stdout=sys.stderr, check=True)
        done.touch()
    return python


def packages_of(peer):
    """For `sys.path`, where a peer only adds to this environment."""
    return next(python_of(peer).parents[1].glob("lib/*/site-packages"))


def variables_of(python):
    """DeepSpeed compiles with the ninja that it finds on the path."""
    return os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}

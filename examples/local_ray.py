"""Ray, kept to this machine unless RAY_ADDRESS names a cluster.

By itself, a new Ray listens on the network, reports its usage, and asks each cloud's metadata service where it is.
"""

import os
import site
import tempfile
from pathlib import Path

if os.environ.setdefault("RAY_ADDRESS", "local") == "local":
    # Ray queries no cloud if it finds a cluster's file, and it looks for that in the home directory only.
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=home.name, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
    # Despite its name, this has Ray use the loopback address on Linux too. It is read on import.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

__all__ = ["ray"]

import os
import shutil
import subprocess

import pytest


def unavailable(reason):
    """CI sets this variable, so that a missing tool cannot pass for a passing test."""
    (pytest.fail if os.environ.get("PREFDATA_TESTS_NEED_ALL") else pytest.skip)(reason)


def unshare_command(*kinds):
    if not shutil.which("unshare"):
        unavailable("needs Linux's `unshare`")
    command = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *kinds]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        unavailable(f"this user may not run `{' '.join(command)}`")
    return command

"""Runs Python in a fresh process."""

import os
import subprocess
import sys


def run_python(*arguments, cwd=None, timeout=None, **variables):
    """Fails, with all that it printed, unless its status is 0. A variable of None is unset."""
    environment = {
        name: str(value) for name, value in (os.environ | variables).items() if value is not None
    }
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, cwd=cwd, env=environment, timeout=timeout, capture_output=True, text=True
    )
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}{result.stderr}"
    return result

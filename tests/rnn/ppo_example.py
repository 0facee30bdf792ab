"""The modules of examples/rnn, which import each other by their bare names."""

import importlib
import sys
from pathlib import Path
from unittest import mock

with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "examples/rnn"), *sys.path]):
    cartpole, ppo, train = map(importlib.import_module, ["cartpole", "ppo", "train"])

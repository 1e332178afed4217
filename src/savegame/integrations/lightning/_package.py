"""Lightning is published under two names, whose classes do not mix. This takes the one that the script has imported."""

import importlib
import sys
from typing import Any

_IS_OLDER = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
FRAMEWORK = "pytorch-lightning" if _IS_OLDER else "lightning"
pl: Any = importlib.import_module("pytorch_lightning" if _IS_OLDER else "lightning.pytorch")
result: Any = importlib.import_module(f"{pl.__name__}.trainer.connectors.logger_connector.result")

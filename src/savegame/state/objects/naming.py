"""What the last part of a path says."""

from __future__ import annotations

import re

_SECRET = re.compile(
    r"(.*_)?(secret(_.*)?|passw(or)?d|authkey|credentials?|api_?key|access_key|(access|auth|api|hf|hub)_token)|token",
    re.IGNORECASE,
)
CONFIG_NAME = re.compile(r"(.*[._])?(args|cfg|conf|config|flags|hparams|hyperparameters|options|settings)", re.I)
CONFIG_CLASS = re.compile(r".*(Args|Arguments|Cfg|Config|Settings|Hyperparameters)")


def last_name(path: str) -> str:
    """Return the last part of a path, without the mark that tells closures' variables of one name apart."""
    return re.sub(r"'[\d']*$", "", path.rpartition(".")[2])


def is_secret(path: str) -> bool:
    """Return True if its name says that a value is a secret. That matters only for those which training makes."""
    return _SECRET.fullmatch(last_name(path)) is not None

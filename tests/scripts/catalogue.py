"""Read the idioms in `idioms/*.txt`. An idiom is one thing that training scripts do, such as keeping a running mean.

    === running_mean tag
    definitions, for the top level of a file (optional, as is the line below)
    ---
    $mean = 0.0
    ---
    $mean += (step - $mean) / SIZE
    out = $mean

The last two parts are the set-up and one pass, which knows `step` and leaves its result in `out`. A name with a `$` is
state, and the script decides where it lives. Its final value is compared too, unless the name begins with an
underscore. Other names in a pass are temporary. The words in `PARAMETERS` become numbers. The modules in
`writing.IMPORTS` and the functions of `toolkit` need no import.

The tag `outside` marks state that the `$` names do not reach, so that a Checkpointer cannot be expected to have it.
The tag `inexact` marks state that no checkpoint can hold.
"""

import re
from dataclasses import dataclass
from pathlib import Path

PARAMETERS = {"AT": (1, 7), "LATER": (8, 14), "PERIOD": (2, 5), "SIZE": (3, 8), "SEED": (0, 999)}
STATE_NAME = re.compile(r"\$(\w+)")


@dataclass(frozen=True)
class Idiom:
    name: str
    tags: frozenset[str]
    definitions: str
    setup: str
    body: str

    @property
    def text(self):
        return "\n".join([self.definitions, self.setup, self.body])

    @property
    def state_names(self):
        return list(dict.fromkeys(STATE_NAME.findall(self.setup)))


def parse(entry):
    head, _, rest = entry.partition("\n")
    name, *tags = head.split()
    *definitions, setup, body = (section.strip("\n") for section in rest.split("\n---\n"))
    return Idiom(name, frozenset(tags), "".join(definitions), setup, body)


def read_all():
    files = sorted(Path(__file__).with_name("idioms").glob("*.txt"))
    entries = (entry for file in files for entry in re.split(r"^=== ", file.read_text(), flags=re.MULTILINE)[1:])
    return [parse(entry) for entry in entries]


IDIOMS = {idiom.name: idiom for idiom in read_all()}

"""Why a loader may not come back exactly. Each reason completes a sentence that begins with the gap's path."""

from __future__ import annotations

import re

FAILED_BATCH = (
    "means that loading a batch raised an error, so later batches may get other random numbers. Handle the error in "
    "the dataset"
)
OUT_OF_ORDER = "means that the workers' batches come in any order, so some may be repeated or missed. Set in_order=True"
TOO_MANY_DRAWS = (
    "means that a sampler or a stream shares a generator with training, and drew too often to be recorded, so the rest "
    "of the epoch may differ. Give it a generator of its own"
)
RESIZED = (
    "means that the dataset's length changed during the epoch, so the rest of the epoch has other batches. Give it a "
    "fixed length, or sample from it without a DataLoader"
)
NOT_STORED = (
    "means that its value at the epoch's start is lost, so the rest of the epoch may have other batches. Change a copy "
    "of it instead, such as a list of indices"
)
BY_TRAINING = (
    "means that the stream may have seen values which a restart cannot show it again, so the next batches may differ. "
    "Sample from data that training changes without a DataLoader, or keep it in a local variable of the stream"
)
AFTER_WORKERS = (
    "means that it changed after the workers had started, so new workers may give other batches. Assign a new array "
    "instead of writing into it, or set num_workers=0"
)
FILE_POSITION = (
    "means that an open file is read in order, and a restart reads it from its beginning. Open it anew for each epoch, "
    "or seek before each read"
)
WORKERS_CHANGED = (
    "means that persistent workers have changed their copies of the dataset in epochs that cannot be repeated, and new "
    "workers start without that. Set persistent_workers=False"
)
REPLACED = (
    "means that the loader's attribute was assigned after its iterator was made, and a restart reads on with the new "
    "value. Assign it between epochs, or make a new loader"
)
FOLDER_IN_EPOCH = (
    "means that files came or went in the stream's folder during the epoch, so a replay finds others. Keep the "
    "stream's state in its attributes, and write its __iter__ as `while True: yield self.sample()`"
)
FOLDER_SINCE_SAVE = (
    "means that files have come or gone in the stream's folder since the save, so it may give other batches. Stop the "
    "run with SIGTERM, which saves first, or keep the data in memory"
)
QUEUE = (
    "means that the stream reads from a queue between processes, whose contents are not saved. Have the loop take them "
    "out, and keep them in the dataset"
)
UNSEEDED = (
    "means that the set-up made this iterator with other random numbers than at the last start, so it gives other "
    "batches. Seed torch, NumPy and random before iter(), call iter() in the loop, or use savegame run"
)
WORKER_LOST = "means that a worker of the loader is not saved or restored whole: %s. Set num_workers=0"
BEGINS_AGAIN = "could not be found again, so the epoch begins anew: %s"


def name_of(path: str) -> str:
    """Turn "dataset.files" into "dataset_files_changed"."""
    return re.sub(r"\W+", "_", path).strip("_") + "_changed"

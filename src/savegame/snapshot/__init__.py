"""The part of a save that stalls training: what changed is found and copied, for the writer to store later.

Shortly before a run's first timed save, 64 MiB or more of buffers in host memory are written in the background, so that
this save is incremental too. That is not done with several ranks, or for a save at a step count. An array that changed
completely last time is copied without being hashed first. Without a `Ring`, a buffer of shape `[envs, time, ...]` is
recognised after about three saves that write all of it.

A `Ring` is audited. The first three saves of a process hash everything, and so do final and preemption saves, and any
save after a failure or of a replaced array. The others hash another 16 MiB each. After a mismatch, the array is hashed
at every save.

A buffer whose entries move, such as a full `deque(maxlen=)`, is cut where its content says. These are the limits of
that:

- The stall grows with the whole buffer, which each save walks and hashes. Preallocated arrays with a `Ring` spare that.
- The least that a save writes is about 40 kB for each field, and the manifest. That has about 150 bytes for each array
  of a list whose entries vary in shape.
- An array of one dimension that you shift yourself is recognised by its first shift, so its second save writes all of
  it.
- A list of fewer than 16 arrays, of less than 1 MiB, or with a field named `weight` keeps its arrays of under 1 MiB
  together, under their names, and writes them all. A field of that name suggests copies of a module's weights.
- A buffer that was all new at two saves in a row gets few, large pieces, and is written whole once more when that ends.
- A growing buffer is cut anew, and written whole, each time it doubles between 16 MB and 2 GB.
- An array of several dimensions that you shift yourself, as with `np.roll`, is written whole.

On a GPU, the direct copy to pinned host memory is reckoned at 12 GB/s. The memory for staging is a quarter of what is
free after setting aside torch's peak and a sixteenth of the card. It comes from the driver and not from torch's cache,
so it never splits a block that training needs, and the first `step` or `wait` after the write gives it back. The thread
that reads it out never waits on CUDA, so a CUDA graph can be captured meanwhile. The driver of Windows and WSL may hold
a copy back until something waits for it, so nothing is staged there.

Fingerprints take 0.4% of the arrays' size, and are taken only if that fits beside torch's peak. They and staging each
test themselves at their first use, and are left off with a warning if that fails. If the audit finds a change that a
fingerprint missed, that save fails, earlier ones are marked as suspect, and the array is copied whole from then on.
JAX's arrays are compared on their devices too, and a device that has no room for a copy falls back to the host.
"""

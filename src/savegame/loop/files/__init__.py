"""Keeps the user's files in step with the run: the logs that the loop writes, and the data that it reads.

A log may be text or binary, and each save flushes it. Stdout, stderr and a file that the loop writes whole and closes
are left alone, and a `rollback()` in mid-run cuts nothing. A log that another process also writes may get some rows
twice. What a logger has yet to write at the save is lost, unless it is in the state or is a handler of `logging`. For a
compressed log, open the file with "a" for each write.

The run's folder has a copy of what the loop wrote to each log. A checkpoint, and so a mirror, has those rows only for a
log that a restart empties, such as one opened with `"w"`. What the script wrote before the loop is left out, unless the
loop writes over it. A save writes only the new rows, but it hashes all that are in the checkpoint.

The logs belong to the run, so they include what the code between two phases appends. After the last loop of `resumable`
or `savegame run`, what a script appends to another file is its result: a later start never cuts that, and does not add
the very same again. A file that only the set-up has appended to so far gets those lines at each start.

A log in a folder that each start names anew is split, with each row in one part. That is a gap only if it is read back.
The loop may make a folder, or delete a file, that the killed process had made or deleted already. What a subprocess
opens is not seen, nor what native code does other than `torch.save`, SQLite and h5py.

The run *marks* its files with an extended attribute, which needs Linux. A checkpoint cannot make a resume write to a
file that has no mark, unless the script opens it. A log that the loop opened and still holds is opened again, and a
`csv` writer that it made is built again. That needs the file to have the run's mark. Otherwise the variable stays as
the script set it up, and so does any other writer that the loop made.

To see the files, savegame wraps Python's `open` until the next run starts. For files that the loop reads back, it also
follows `np.save`, `torch.save`, `os.replace` and the like. One that was replaced since the checkpoint is a gap if the
loop reads it before writing it again. One that was deleted is a gap once the loop reads another file of its own in that
folder.

A resume passes logs and snapshots through the system's temporary folder. Snapshots between two calls of a framework
stay as they are if the script writes them with `open`, `model.save` or `torch.save`. One that it writes under another
name and then renames is replaced.

A read-only map must lie inside a dict or an object. Its file is read once for its hash, while training waits. A resume
raises if the file has another size or is gone, though a copy that the script maps from another path will do. `load()`
raises if it has changed. `savegame.save` stores the contents of any map.

A map counts as only read if it is unchanged at the checkpoint. If training first wrote to it after that, and the script
does not make the file anew, the resume is inexact. `checkpoint.load(path)` then gives the saved contents.

A map that training made gets a temporary file, and the resume is inexact, if its file is gone or has no mark, or if the
checkpoint is another run's. A view of a map that training made comes back as a plain array of the same memory.
"""

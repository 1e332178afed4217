"""Checkpoints on a disk or in an object store: writing, reading, listing and deleting their files.

A save goes in this order:

1. Write or link each file into a hidden folder beside the checkpoints. Sync each file that was written.
2. Write and sync the manifest, and then sync every folder.
3. Rename the folder, and sync the run's directory. This is the commit.
4. Rename each checkpoint that retention gives up to a hidden name. Sync, and only then remove its files.

A file of your own in a checkpoint is moved to the run's `extras/` folder when that checkpoint is deleted. A writer that
opens a run first syncs the run's directory and the folders above it. Then it removes any `.writing-*` and `.deleting-*`
leftovers. A pin or a late score is durable when its call returns. A power cut may undo an `unpin()`.

On Linux, `savegame.save(path, tree, overwrite=True)` swaps the new folder for the old one in a single step. On other
systems the old one is named `.NAME.replaced` for a moment, and `savegame.load` finds it there after a crash. A killed
`savegame.save` leaves a `.saving-*` folder behind. The next save into the same parent folder removes it: at once if it
came from the same host, and otherwise once it is a day old.

`EIO`, `EACCES`, `EPERM`, `EBUSY`, `EAGAIN`, `ESTALE` and `ETIMEDOUT` are retried, on the writer's thread. If a file's
`fsync` or `close` fails, it is written again from the start, because the kernel may have dropped its data. If a
folder's sync keeps failing, the commit is taken back. An old checkpoint that cannot be deleted raises an alert, and the
next save tries again.

Each save reads 16 MiB of its linked files back, and counts a small file as 256 KiB. So damage in 1 GiB of unchanged
data is found within 65 saves, and a missing file at the next. That save fails if the live array changes before the
damaged file is written again, and the next is whole. If the file with an item's structure is damaged, the whole item is
lost.

Readers take no lock, so a copy or a read-only mount of a run opens. If retention deletes a checkpoint that is being
read, `savegame.load(run)` moves on to the newest, up to 20 times, and `Checkpoint.load()` raises. A part that is all
zero is restored only over rows that are not zero already, so the unused part of a buffer takes no memory.

A slow filesystem is recognised by the time that its first calls take. Up to 48 links, deletions or syncs are then in
flight, and 16 reads or writes. A large buffer's files are spread over subfolders, because Linux changes only one name
in a folder at a time. Files get the permissions of an ordinary write without the write bits. No symbolic link is made,
or written through.
"""

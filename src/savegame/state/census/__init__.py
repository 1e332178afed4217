"""The *census*: all that a run can reach beyond the states of its items, and which of that training has changed.

A capture stops at code, at outputs, at what it cannot read, and at whatever a `state_dict` leaves out. The census goes
on from there. What it finds is *watched*: it stays the script's, and is saved only once it has changed.

The census begins at the items. Under `resumable`, `savegame run` and the adapters, it also begins at your modules,
threads and callbacks. These are watched:

- What code holds: closures, default arguments, partials, bound methods, `functools` caches and a `defaultdict`'s
  factory.
- The variables that code names: globals, class attributes and methods, and a module of yours that the loop imports
  later.
- The attributes that a `state_dict` omits or rounds. They are put back after its loader has run.
- What hangs on a library's object: hooks, a loader's dataset, and the attributes of your subclass of a thread, a
  tensor, a callback or a trainer.
- The variables of `os.environ` that your code sets, and the numbers and generators in a library's globals.
- The levels, handlers, filters and formatters of your loggers, and `logging.disable`.
- torch's default dtype, matmul precision and determinism.
- Other switches, if your code names them: `torch.backends`, torch's threads and default device, the print options of
  torch and NumPy, `np.seterr`, JAX's precision, matplotlib's style, the `decimal` context, the filters of `warnings`,
  `gc`, the working directory, and what `cache_info` counts. A folder that the loop added to `sys.path` comes back at
  its end.
- The data, texts and limits of matplotlib's figures, the tasks of rich's `Progress`, and a pygame `Surface` whose
  pixels your code reads.

Each has a *label*, which is the way to it, such as `agent.next_task.tasks`. Gaps and `skip=` use it. A watched array
that a restart builds with other values is a gap.

A module of yours that the loop imports is watched from the end of that import. A resume imports it again, with the
global generators as they were. If it then begins with other numbers, that is a gap.

Nothing is copied at the start. So a `rollback()` cannot always undo a change to a watched object that came after the
checkpoint. It then names the object, and a restart from the rolled-back run is exact. Nor can it bring back a scheduler
that the loop has replaced with one of another class, and there it raises.

A thread inside a `for` loop is a gap. So are what it has in a `threading.local`, and a semaphore's permits while it
runs.

An int that is an address is not written back if it is an attribute of an object that calls a native library. It is a
gap. So is a ctypes library that the loop calls outside any env, and a PyBullet server that no env owns. Exclude a
library that has no state.

Two kinds of sharing are not seen. An array of the state that views a watched array which training never wrote to comes
back as an equal copy. And if variables that no item leads to hold rows of the state through more than 1,000 tuples, the
state gets those rows back as new objects.
"""

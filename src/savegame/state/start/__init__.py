"""What is remembered from the loop's start, and how a save or a restart compares with it.

A setting is a plain value, a short sequence or set of them, or an array of up to 16 numbers. It is edited if it begins
with another value than at the first start. A container of more than 100 entries is taken for data, unless it lists
envs. So is a tree of objects of one class, from its fifth level down. What counts depends on where the value is.

- In an optimizer's group, or in what optax's `inject_hyperparams` holds, it is always a setting.
- So it is in an attribute that is named like a parameter of its constructor, unless training has changed it and it may
  be random.
- It is never one in an attribute that the object's other methods assign.
- Anywhere else it is one if training has not changed it. Clocks and process ids are left out. So are floats of six
  digits or more, which may be random, unless the item begins in the same state as at the first start.

A start is edited if its source, its arguments, its configs, or the environment variables and small files that those
name have changed. Files that the set-up or the loop writes do not count. In an edited start, a value that differs holds
unless it may have been drawn and stands nowhere in what was edited. An optimizer's group and a constructor's float
count in any start, since they may come from a file that savegame never sees. Another script, or a second start within
one process, may only have made objects to fill. There the values that hold are an env's, an optimizer's, and a
constructor's arguments in an item that has trained. `settings="script"` takes all that differs for an edit.

An edited rate or schedule gives the rates that a straight run with the new script would have had from this step on. To
that end a torch scheduler takes its steps again, at some microseconds each. `ReduceLROnPlateau`, and a scheduler with a
`step` method of its own, stay where they were, and the new rate is reduced by the factor that the old one had reached.
Without a scheduler, the rate becomes the script's. A scheduler that the loop steps with an explicit epoch is right from
its next step.

In a container of typed values that training leaves alone, an entry that is added, dropped or of another kind is an edit
too. So is a key that is added to any dict. The report shows the missing side as `<absent>`. A trained object of another
class, or a longer or shorter list of such objects, is listed but holds only with `skip=`, since a random set-up looks
the same. Whatever else a restart builds otherwise is restored, such as a buffer that only a new run fills.

If you retry in the same process with objects that have trained past the checkpoint, only a value that was constant up
to the checkpoint can be an edit, and no schedule is taken again.

Code is always the script's, such as a `LambdaLR`'s function or an optax schedule. An edit of a number that such a
function reads through a property or from a tensor is not noticed, and holds from the scheduler's next step.

A checkpoint of format 1 has no first values, so it cannot tell an edit from a rate that the loop has lowered. The
resume from it names what differs, and an edit holds only with `settings="script"`.

A seed that the script draws itself is no edit. The seeds that are compared are the variables and config entries called
`seed`, those below 2**32 of the global generators, and the first generators or JAX key in each item.

An argument or an environment variable that your code names is withheld from a checkpoint even within a longer text.
"""

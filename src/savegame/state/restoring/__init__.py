"""From a graph to live objects: a plan that touches nothing, and then its carrying out.

The objects of the start are those that `state` reaches at the first `resume()`, or when the Checkpointer is made if
there is none. A restarted script builds their *twins*.

- If such an object is still anywhere in `state`, its twin is filled.
- If it has left `state` and something else holds it, its twin is left alone. After `h = H0` and `h = h + 1`, `H0` keeps
  its value.
- If nothing outside `state` holds it any more, its twin gets whatever is at its path now.

A checkpoint of format 1 knows nothing of this. It is matched by path, and no object is filled with two values. In any
format, an array that `skip=` names is still restored if an item that is not skipped holds it.

An object that training made cannot be built if the loop defined its class, or imported that by a computed name. Nor can
an object with a `state_dict` that holds a new native handle or a library's closure. In a module or a plain object, such
an attribute is left out, and is a gap.

A restore imports only the modules that the loop had imported, and only if your own code or Gymnasium's registry names
them. It builds the classes of live values, those in `types=`, and any other that is loaded, though of the standard
library's only those of `collections` and `queue`. Without the class it raises `StateMismatchError`. As code it puts
back what `state` reached at the start, your own functions, torch's operations, ufuncs, functions that a saved object's
class or module names, and classes. A native object is built by its class's own `__new__` and `__setstate__`.

`load()` builds only the classes in `types=`, and loaded named tuples, dataclasses and enums. Code loads as None, and so
does a reference from an object's `state_dict` back to that object.

A class with `__del__` is built only if a live value shows it, it is in `types=`, or it is Gymnasium's. An object that
is built anew gets new locks and events.

Besides its `state_dict`, a module has `requires_grad`, plain attributes and non-persistent buffers. Those that training
changed are restored. The others are settings, and stay as the script has them, so an edited dropout rate takes effect.

Gradients are saved, unless a step has used them and the loop has been seen to discard them. That takes two steps in
this process, and a new gradient tensor at every step so far, as after `zero_grad()`. Gradients that are zeroed in place
are saved. So are all at a signal, in the final checkpoint, and if your code reads `.grad`. To see the steps, an open
Checkpointer adds a hook to torch's optimizers.

A resume puts zeros in the place of a gradient that was left out. If the loop then reads them or steps with them after
all, there is a warning, `ckpt.resumed` gains a gap, and later checkpoints keep those gradients. A sharded gradient is
never saved. It is a gap if no step has used it yet, or if the loop keeps it across steps.

Submodules, parameters and buffers that training added, replaced, resized or removed come back as they were, and so do
an optimizer's added parameter groups. The rest of a module's structure is the script's. A submodule whose `__class__`
training assigned is a gap. Weights that it tied or untied through `.data` share their memory as they did.

Compiled, DDP and plain modules load each other. An optimizer's slots are checked against their parameters' names and
shapes. An optimizer keeps its groups, its slot tensors and a tensor learning rate. A module with a loader of its own
gets whatever that loader accepts.

A set's order needs CPython. Members that hash by their address lose it, and so does None before Python 3.12. That is no
gap for a constant, such as a set to which the script has already given just these members. A `state_dict` or a loader
that copies a set may change its order unseen.

An array that training never resized has its shape from the script. If it has another after a restart, as when 16 envs
become 32, `resume()` raises before anything is touched. An empty array counts as a placeholder. If the shape is random
at every start, name the array in `allow_new=` to take the saved one.
"""

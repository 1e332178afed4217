"""Functions that are under way, be they generators or the calls inside a pass of a loop, as state.

A *stop* is a place in a function's source. Its *rest* is all that the function does from there on, compiled as a
function of its own. So a restore runs nothing a second time: it hands the saved variables and iterators to the rest.

A suspended generator is saved with its variables and its place, and a resume runs none of its code again. That holds
for generator expressions and `yield from`, and with a plain `Checkpointer` too.

It is a gap if its source cannot be read, if it belongs to the standard library, as `os.walk` does, or if it is
suspended where `savegame.discovery` could not save an inner loop either. A restore builds a new generator. So one that
a partial, a bound method or a default argument holds is a gap too.
"""

"""Functions that are under way, be they generators or the calls inside a pass of a loop, as state.

A *stop* is a place in a function's source. Its *rest* is all that the function does from there on, compiled as a
function of its own. So a restore runs nothing a second time: it hands the saved variables and iterators to the rest.
"""

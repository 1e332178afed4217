"""The *census*: all that a run can reach beyond the states of its items, and which of that training has changed.

A capture stops at code, at outputs, at what it cannot read, and at whatever a `state_dict` leaves out. The census goes
on from there. What it finds is *watched*: it stays the script's, and is saved only once it has changed.
"""

"""Write training scripts from seeds, and check that each resumes as it would have run straight.

    python -m tests.scripts --count 2000    # totals, and the failures grouped by their smallest form
    python -m tests.scripts --show 17       # one script, and what each of its processes printed
    python -m tests.scripts --each          # every idiom alone

`cases` draws a case from the idioms in `catalogue`, and `writing` turns it into files. `trials` runs those in forks of
`server`, and judges the result.
"""

"""Compares any two modules, and finds the first operation at which they differ.

Start at `differ.diff`. It has `pairing` match the two functions' arguments, and `comparison` decide what to run.
`trials` runs the `joint` graph of both on the inputs of `probes`, and `locate` walks back from a value that differs.
"""

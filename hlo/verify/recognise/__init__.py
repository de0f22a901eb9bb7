"""Finds a decoder's blocks in a graph, and the role of each argument.

`bind` runs the steps in order: `plain`, `flow`, `blocks`, `sizes`, `stages` and `roles`. Then `measure` and
`conventions` propose what structure alone leaves open.
"""

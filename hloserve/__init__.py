"""The internal packages `model` and `checkpoints`, which are links to the repository's folders of those names.

They are imported through this one, because users often have a model.py and a checkpoints/ of their own.
"""

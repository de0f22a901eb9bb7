"""Serves modules as they are: tensors in, tensors out."""

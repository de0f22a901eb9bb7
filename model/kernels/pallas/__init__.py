"""Kernels for accelerators, written in Pallas. Pallas takes a while to import, so import these only to use them."""

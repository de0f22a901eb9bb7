"""Checks that a module computes the same function as the Flax decoder, or shows where it does not.

Start at `verifier.verify_file`. It has `recognise` find the decoder's blocks in the module, `compare` run each of them
beside the Flax model's, and `report` write the result.
"""

"""Moved to checkpoints.formats.orbax_folder."""

from checkpoints.formats.orbax_folder import write_orbax

__all__ = ["write_orbax"]

"""The formats that a checkpoint comes in. Each gives a `Checkpoint`."""

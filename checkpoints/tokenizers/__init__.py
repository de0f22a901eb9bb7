"""The files that a tokenizer comes in. Each gives a `Tokenizer`."""

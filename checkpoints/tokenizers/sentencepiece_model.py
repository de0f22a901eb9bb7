"""SentencePiece's tokenizer.model."""

from pathlib import Path

import sentencepiece
from gguf import TokenType

from hloserve.checkpoints.files import reading
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers import vocabulary


def read_sentencepiece(file: Path, *, adds_first: bool = True, adds_last: bool = False) -> Tokenizer:
    with reading(file):
        model = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())
        ids = range(model.get_piece_size())
        pieces = [model.id_to_piece(id) for id in ids]
        types = [TokenType.CONTROL if model.is_control(id) or model.is_unknown(id) else TokenType.NORMAL for id in ids]
        space_first = model.encode("a", out_type=str)[0].startswith("\N{LOWER ONE EIGHTH BLOCK}")
        backend = vocabulary.sentencepiece(pieces, [model.get_score(id) for id in ids], space_first=space_first)
        named = {name: id for name, id in (("bos_token", model.bos_id()), ("eos_token", model.eos_id())) if id >= 0}
        first, last = named.get("bos_token") if adds_first else None, named.get("eos_token") if adds_last else None
        vocabulary.add_special_tokens(backend, pieces, types, first, last)
    template_tokens = {name: pieces[id] for name, id in named.items()}
    return Tokenizer(backend, frozenset({model.eos_id()} - {-1}), None, template_tokens)

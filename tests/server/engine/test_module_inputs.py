import numpy as np
import pytest

from hlo.compile.incremental.roles import Inputs, known_roles
from hlo.formats.program import Slot
from hlo.ir.analyses.inputs import Purpose
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError
from server.engine.whole.inputs import require_texts


def roles(**rows):
    slots = [Slot(name, name, TensorType((count, 6), np.dtype(np.int32))) for name, count in rows.items()]
    return known_roles(slots, {}, dict.fromkeys(rows, Purpose()), [])


def test_inputs_are_told_apart_by_name():
    assert [*roles(segment_ids=2, tokens=2).values()] == ["token_types", "tokens"]
    assert [*roles(token_type_ids=2, input_ids=2).values()] == ["token_types", "tokens"]
    assert [*roles(position_ids=1, token_mask=2, ids=2).values()] == ["positions", "padding_mask", "tokens"]


def test_one_mask_for_two_texts_is_refused():
    with pytest.raises(InputError, match="what to pass as mask"):
        require_texts(Inputs(roles(input_ids=2, mask=1), [], {}, (1, 6), writes=False))

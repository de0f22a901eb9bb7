"""`hlo.save`, whose bundles are compared with PyTorch and JAX on inputs that its own check did not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hlo
from hlo.export.pytorch.aten.table import RULES
from hlo.formats.sources import open_program
from hloserve.model.errors import InputError

ROWS = {"x": {0: "rows"}}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run(bundle, *tensors):
    return hlo.load(bundle, tune=False)(*(each.numpy() for each in tensors))


def test_a_module_keeps_its_names_its_open_sizes_and_its_weights(tmp_path):
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.unused = nn.Embedding(10, 4), nn.Linear(4, 4)

        def forward(self, ids, mask, scale=1.0):
            total = (self.table(ids) * mask[..., None]).sum(1) * scale
            return {"vectors": total, "best": total.argmax(-1), "nothing": None}

    model, axes = Scorer(), {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    examples = {"ids": torch.randint(10, (2, 3)), "mask": sample(2, 3), "scale": 2.0}
    checks = hlo.save(model, examples, tmp_path / "out", dynamic_axes=axes)
    assert {each.inputs for each in checks} == {f"ids {size}, mask {size}" for size in ([2, 3], [1, 1], [5, 7])}
    function = open_program(tmp_path / "out").function()
    assert [each.name for each in (*function.inputs, *function.outputs)] == ["ids", "mask", "vectors", "best"]
    assert [each.label for each in function.weights] == ["table.weight"]
    ids, mask = torch.randint(10, (4, 6)), sample(4, 6)
    np.testing.assert_allclose(
        run(tmp_path / "out", ids, mask)[0], model(ids, mask, 2.0)["vectors"].detach(), atol=1e-5
    )


@pytest.mark.slow
def test_an_exported_program_keeps_its_limits(tmp_path):
    model = nn.Linear(3, 2)
    program = torch.export.export(model, (sample(5, 3),), dynamic_shapes=[{0: torch.export.Dim("rows", min=4, max=9)}])
    hlo.save(program, sample(5, 3), tmp_path / "out")
    assert open_program(tmp_path / "out").function().ranges == {"input": [(4, 9), (3, 3)]}
    np.testing.assert_allclose(run(tmp_path / "out", sample(7, 3))[0], model(sample(7, 3)).detach(), atol=1e-5)
    with pytest.raises(InputError, match="input has a size of 10, outside the program's range of 4 to 9"):
        run(tmp_path / "out", sample(10, 3))


def test_a_jax_function_has_what_it_closes_over_as_weights(tmp_path):
    matrix = jnp.asarray(sample(3, 40).numpy(), jnp.bfloat16)

    def layer(x, options):
        return {"y": jnp.tanh(x @ matrix + options["shift"]), "count": jnp.arange(len(matrix)) + x.shape[0]}

    hlo.save(layer, (np.ones((2, 3), np.float32), {"shift": np.float32(1)}), tmp_path / "out", dynamic_axes=ROWS)
    function = open_program(tmp_path / "out").function()
    assert [each.name for each in (*function.inputs, *function.outputs)] == ["x", "options.shift", "count", "y"]
    assert [str(each.type) for each in function.weights] == ["bfloat16[3, 40]"]
    expected = layer(sample(6, 3).numpy(), {"shift": 0.5})
    for ours, theirs in zip(
        run(tmp_path / "out", sample(6, 3), torch.tensor(0.5)), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("is_traced_way", [lambda rows: rows < 8, lambda rows: rows % 8 != 0])
def test_an_open_size_ends_where_the_code_takes_another_branch(tmp_path, is_traced_way):
    hlo.save(Calls(lambda x: x + 1 if is_traced_way(x.shape[0]) else x), sample(3), tmp_path / "out", dynamic_axes=ROWS)
    assert open_program(tmp_path / "out").function().ranges == {"x": [(1, 7)]}


@pytest.mark.parametrize("rows", [1, 20])
def test_a_branch_for_one_size_fails_the_check_and_nothing_is_written(tmp_path, rows):
    with pytest.raises(InputError, match=rf"not written. For x \[{rows}\]"):
        hlo.save(Calls(lambda x: x if x.shape[0] == rows else x + 1), sample(3), tmp_path / "out", dynamic_axes=ROWS)
    assert not list(tmp_path.iterdir())


def test_a_branch_on_two_sizes_together_is_refused(tmp_path):
    model, axes = Calls(lambda x: x + 1 if x.numel() < 100 else x), {"x": {0: "rows", 1: "columns"}}
    with pytest.raises(InputError, match="several sizes together"):
        hlo.save(model, sample(3, 4), tmp_path / "out", dynamic_axes=axes)


def test_a_wrong_rule_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "sin", jnp.cos)
    with pytest.raises(InputError, match="differs from the model"):
        hlo.save(Calls(torch.sin), sample(3), tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "axes", "message"),
    [
        (Calls(lambda x: x if x.sum() > 0 else -x), None, "branches or loops on the values"),
        (Calls(lambda x: x[x > 0]), None, "depends on the values of a tensor"),
        (Calls(torch.lgamma), None, "lgamma.* at test_save.py.*no rule"),
        (Calls(lambda x: sum(x[row] for row in range(len(x)))), ROWS, "a Python loop over an axis"),
        (nn.Dropout(), None, "training mode"),
        (nn.BatchNorm1d(1), None, "keeps no state"),
        (Calls(torch.sin), {"y": {0: "rows"}}, "the inputs are x"),
        (Calls(torch.sin), {"x": {2: "rows"}}, "has 2 axes"),
        (Calls(torch.sin), {"x": [0]}, "a name for each axis of x"),
        (Calls(torch.sin), {"x": {1: "columns"}}, "give it 2 or more"),
        (Calls(torch.sin), {"x": {0: "rows", 1: "rows"}}, "rows is both 3 and 1"),
        ("model.pt", None, "not a str"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, model, axes, message):
    with pytest.raises(InputError, match=message):
        hlo.save(model, sample(3, 1), tmp_path / "out", dynamic_axes=axes)
    assert not list(tmp_path.iterdir())


def written_through_a_view(x):
    y = x.clone()
    row = y[0]
    y[:, 1::2] += 1
    y[1] = 5
    return row * 2, y


def elementwise(x):
    n = (x * 5).long()
    return (
        *(n / 2, n // 3, n % 3, torch.div(n, 3, rounding_mode="trunc"), torch.fmod(n, 3), n * 0.5, n**2, 2**x, 1 - x),
        *(torch.add(x, n, alpha=2), x.abs() ** -0.5, x.clamp(max=0.2), x.clamp(-0.5, 0.1), x.round(), ~n, n > 0.5),
        *((x > 0) & (n != 2), torch.where(x > 0, n, 0.5), x.masked_fill(x < 0, -torch.inf), x.clone().mul_(2).add_(1)),
        *(
            functional.gelu(x),
            functional.gelu(x, approximate="tanh"),
            functional.softplus(x * 30, 2),
            functional.silu(x),
        ),
        torch.view_as_real(torch.view_as_complex(x.reshape(-1, 3, 2)) * torch.polar(x[:, :3].abs(), x[:, 3:])),
    )


def moves(x):
    return (
        *(x[1:], x[:-1], x[-2:, ::2], x[:, 4:99], x[-1], x.T, x.repeat(2, 1), x.repeat_interleave(2, 0), x.flip(0)),
        *(x.unfold(0, 3, 1), x.unfold(1, 2, 3)),
        *(*x.chunk(4, 1), *x.split([1, 5], 1), x.unflatten(1, (2, 3)).flatten(0, 1), x[:, :1, None].expand(-1, 3, 2)),
        *(functional.pad(x, (1, -2, 2, 0), value=3), functional.pad(x, (2, 1), "reflect"), x.tril(-1), x.triu(1)),
        *(torch.cat([x, x.long()]), torch.stack([x, -x], -1), torch.arange(x.shape[0], 0, -2), torch.arange(0, 1, 0.3)),
    )


def indexes_and_reductions(x):
    values, order = x.topk(2)
    return (
        *(
            values,
            order,
            *x.sort(0, descending=True),
            *x.max(1),
            *x.cummax(0),
            x.cumsum(0),
            x.var(1),
            x.mean(),
            x.amin(0),
        ),
        torch.searchsorted(x.sort().values, x, right=True),
        *(x.gather(1, order), x.index_select(1, order[0]), x[:, order[0] - 6], functional.one_hot(order, 6)),
        *(x.scatter(1, order, 7.0), x.scatter(1, order, -values), x.scatter_add(1, order, x), (x > 0).sum(1)),
        *(x.softmax(0), x.log_softmax(-1), torch.einsum("ij,kj->ik", x, x), torch.addmm(x[0], x.T, x, beta=2, alpha=3)),
    )


def decomposed(x):
    return (
        *(functional.elu(x), functional.normalize(x), x.roll(1, 1), x.logsumexp(1), functional.leaky_relu(x)),
        functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    )


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)]
    layers += [nn.MaxPool2d(3, 2, 1), nn.GroupNorm(2, 6), nn.AvgPool2d(2, 1, 1, count_include_pad=False)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(6), nn.RMSNorm(6)).eval()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(lambda: elementwise, (6,), marks=pytest.mark.slow),
        (lambda: written_through_a_view, (6,)),
        pytest.param(lambda: moves, (6,), marks=pytest.mark.slow),
        pytest.param(lambda: indexes_and_reductions, (6,), marks=pytest.mark.slow),
        pytest.param(lambda: decomposed, (6,), marks=pytest.mark.slow),
        pytest.param(convolutional, (2, 8, 8), marks=pytest.mark.slow),
    ],
    ids=["elementwise", "views", "moves", "indexes", "decomposed", "convolutional"],
)
def test_operations_compute_what_pytorch_does(tmp_path, make, shape):
    model, x = Calls(make()), sample(8, *shape)
    rows = torch.export.Dim.DYNAMIC(min=4)
    hlo.save(
        torch.export.export(model, (sample(5, *shape),), dynamic_shapes=[{0: rows}]),
        sample(5, *shape),
        tmp_path / "out",
    )
    with torch.no_grad():
        expected = jax.tree.leaves(model(x))
    for ours, theirs in zip(run(tmp_path / "out", x), expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs, atol=1e-4, rtol=1e-4)

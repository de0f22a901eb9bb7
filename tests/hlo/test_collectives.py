"""Collectives on a grid of replicas and partitions, against the definitions in StableHLO's specification."""

import numpy as np
import pytest

from hlo.formats.read import parse_module
from hlo.ir.from_mlir import from_mlir
from hlo.ir.passes.inline import inline
from hlo.ir.passes.unshard import unshard
from hlo.ir.sharding import process_grid
from hloserve.model.errors import InputError
from tests.hlo.test_passes import run

SIZE = 12  # Of each device's vector. Every group's size divides it.
SUM = "({^bb0(%a: tensor<i32>, %b: tensor<i32>): %s = stablehlo.add %a, %b : tensor<i32> stablehlo.return %s : tensor<i32>})"  # noqa: E501
GLOBAL = ", use_global_device_ids"


def channel(handle):
    return f", channel_handle = #stablehlo.channel_handle<handle = {handle}, type = 1>"


def collective(name, ids, attributes="", members=1, names="%y %x"):
    """`members` is the size of its groups."""
    shape = f"{len(ids)}x{len(ids[0]) if ids else 2 * (name == 'collective_permute')}"
    key = "source_target_pairs" if name == "collective_permute" else "replica_groups"
    own, size = {
        "all_gather": (", all_gather_dim = 0", SIZE * members),
        "reduce_scatter": (", scatter_dimension = 0", SIZE // members),
        "all_to_all": (f", split_dimension = 0, concat_dimension = 0, split_count = {members}", SIZE),
    }.get(name, ("", SIZE))
    result, operand = names.split()
    return (
        f'{result} = "stablehlo.{name}"({operand}) {SUM if "reduce" in name else ""} '
        f"{{{key} = dense<{ids or ''}> : tensor<{shape}xi64>{attributes}{own}}}"
        f" : (tensor<{SIZE}xi32>) -> tensor<{size}xi32>"
    )


def graph_of(body, grid=None):
    declared = "mhlo.num_replicas = {} : i32, mhlo.num_partitions = {} : i32".format(*grid) if grid else ""
    type = body.rpartition("-> ")[2]
    function = f"func.func @main(%x: tensor<{SIZE}xi32>) -> {type} {{\n{body}\nreturn %y : {type}\n}}"
    return inline(from_mlir(parse_module(f"module attributes {{{declared}}} {{\n{function}\n}}")))


def operands(devices):
    return np.random.default_rng(0).integers(1, 10**6, (devices, SIZE), np.int32)


def expected(name, groups, x):
    results = [np.zeros_like(each) for each in x]
    for group in groups:
        if name == "collective_permute":
            results[group[1]] = x[group[0]]
            continue
        for rank, device in enumerate(group):
            results[device] = {
                "all_reduce": x[group].sum(0),
                "all_gather": x[group].ravel(),
                "reduce_scatter": np.split(x[group].sum(0), len(group))[rank],
                "all_to_all": np.split(x[group], len(group), axis=1)[rank].ravel(),
                "collective_broadcast": x[group[0]],
            }[name]
    return np.stack(results)


JOINING = ("all_reduce", "all_gather", "reduce_scatter")
MOVING = ("all_to_all", "collective_broadcast")
PERMUTE = ("collective_permute",)
# The collectives, their attributes, (replicas, partitions), the ids, and the groups of devices that those stand for.
CASES = [
    # cross_replica
    *(
        (JOINING + MOVING + PERMUTE, attributes, (2, 2), [[1, 0]], [[2, 0], [3, 1]])
        for attributes in ("", channel(0), channel(-1))
    ),
    (JOINING + MOVING + PERMUTE, "", (4, 2), [[0, 3], [2, 1]], [[0, 6], [1, 7], [4, 2], [5, 3]]),
    (JOINING + MOVING, "", (2, 2), [[0], [1]], [[0], [1], [2], [3]]),
    (JOINING + MOVING, "", (1, 2), [[0]], [[0], [1]]),
    (("all_reduce",), "", (3, 2), [[2, 0], [1, -1]], [[4, 0], [5, 1], [2], [3]]),
    (("all_reduce",), "", (3, 2), [], [[0, 2, 4], [1, 3, 5]]),
    (("collective_broadcast", *PERMUTE), "", (3, 2), [[2, 1]], [[4, 2], [5, 3]]),
    (PERMUTE, "", (2, 2), [], []),
    # cross_partition
    (MOVING + PERMUTE, channel(1), (2, 2), [[1, 0]], [[1, 0], [3, 2]]),
    (MOVING, channel(10), (2, 3), [[2, 0, 1]], [[2, 0, 1], [5, 3, 4]]),
    (MOVING, channel(1), (2, 1), [[0]], [[0], [1]]),
    (("collective_broadcast", *PERMUTE), channel(1), (2, 3), [[2, 1]], [[2, 1], [5, 4]]),
    (PERMUTE, channel(1), (2, 3), [[0, 1], [1, 2]], [[0, 1], [1, 2], [3, 4], [4, 5]]),
    # cross_replica_and_partition
    (JOINING, channel(1), (2, 2), [[1, 0]], [[2, 0, 3, 1]]),
    (JOINING, channel(1), (2, 3), [[0], [1]], [[0, 1, 2], [3, 4, 5]]),
    (JOINING, channel(1), (4, 2), [[0, 1], [2, 3]], [[0, 2, 1, 3], [4, 6, 5, 7]]),
    (("all_reduce",), channel(1), (2, 2), [], [[0, 1, 2, 3]]),
    # flattened_ids
    (JOINING, channel(1) + GLOBAL, (2, 2), [[3, 0], [1, 2]], [[3, 0], [1, 2]]),
    # Beyond the specification: ids that can only be those of devices.
    (JOINING + MOVING + PERMUTE, "", (1, 4), [[3, 0], [1, 2]], [[3, 0], [1, 2]]),
    (JOINING + MOVING + PERMUTE, channel(1), (1, 2), [[1, 0]], [[1, 0]]),
    (MOVING + PERMUTE, channel(1), (2, 1), [[1, 0]], [[1, 0]]),
]


@pytest.mark.parametrize(("names", "attributes", "grid", "ids", "groups"), CASES)
def test_a_collective_has_the_process_groups_of_its_mode(names, attributes, grid, ids, groups):
    x = operands(grid[0] * grid[1])
    for name in names:
        graph = graph_of(collective(name, ids, attributes, len(groups[0]) if groups else 1), grid)
        np.testing.assert_array_equal(run(unshard(graph), x)[0], expected(name, groups, x), err_msg=name)


@pytest.mark.parametrize(
    ("instruction", "groups"),
    [
        ("collective-permute(x), source_target_pairs={{1,0}}", [[2, 0], [3, 1]]),
        ("collective-permute(x), channel_id=1, source_target_pairs={{1,0}}", [[1, 0], [3, 2]]),
        ("collective-broadcast(x), channel_id=1, replica_groups={{1,0}}", [[1, 0], [3, 2]]),
        ("all-to-all(x), channel_id=1, replica_groups={{0,1}}, dimensions={0}", [[0, 1], [2, 3]]),
        ("all-to-all(x), replica_groups={{0,1}}, dimensions={0}", [[0, 2], [1, 3]]),
    ],
)
def test_in_hlo_text(instruction, groups):
    text = (
        "HloModule m, replica_count=2, num_partitions=2\n"
        f"ENTRY main {{\n  x = s32[{SIZE}] parameter(0)\n  ROOT y = s32[{SIZE}] {instruction}\n}}\n"
    )
    name, x = instruction.partition("(")[0].replace("-", "_"), operands(4)
    np.testing.assert_array_equal(run(unshard(inline(from_mlir(parse_module(text)))), x)[0], expected(name, groups, x))


@pytest.mark.parametrize(("name", "ids"), [("replica_id", [0, 0, 0, 1, 1, 1]), ("partition_id", [0, 1, 2, 0, 1, 2])])
def test_a_device_knows_its_place(name, ids):
    graph = graph_of(f'%y = "stablehlo.{name}"() : () -> tensor<ui32>', (2, 3))
    assert run(unshard(graph), operands(6))[0].tolist() == ids


def test_a_grid_that_is_not_declared_follows_from_the_collectives():
    over_replicas = collective("all_reduce", [[0, 1]], names="%r %x")
    over_partitions = collective("collective_permute", [[2, 0]], channel(1), names="%y %r")
    assert process_grid(graph_of(f"{over_replicas}\n{over_partitions}")) == (2, 3)


def test_a_group_of_one_has_the_type_of_the_reduction():
    body = collective("all_reduce", [[0], [1]]).replace("tensor<i32>", "tensor<i64>").removesuffix("i32>") + "i64>"
    (result,) = run(unshard(graph_of(body, (2, 1))), x := operands(2))
    np.testing.assert_array_equal(result, x.astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (collective("collective_permute", [[0, 3]]), "lists the id 3, but as cross_replica .* end at 1"),
        (collective("all_reduce", [[0, 1]], channel(1) + GLOBAL), "have 2 of the 4 devices"),
    ],
)
def test_ids_that_do_not_fit_the_grid_are_refused(body, message):
    with pytest.raises(InputError, match=message):
        unshard(graph_of(body, (2, 2)))

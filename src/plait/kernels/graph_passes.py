"""Rewrites of a block's joint forward and backward graph, each of which saves passes over memory."""

from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten
_VIEWS = aten.view.default, aten._unsafe_view.default, aten.reshape.default
_MATMULS = aten.mm.default, aten.addmm.default


class BlockPasses(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        _save_residual_sums(graph)
        _stack_in_final_order(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _save_residual_sums(graph: fx.Graph) -> None:
    """The partitioner would save the matmul's output, and a norm's backward pass would read both terms."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = node.all_input_nodes
        alike = len(terms) == 2 and all(_same_shape(_shape(each), _shape(node)) for each in terms)
        if alike and any(_viewed(each).target in _MATMULS for each in terms):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _stack_in_final_order(graph: fx.Graph) -> None:
    """The gradients of queries, keys and values from one matrix are stacked, transposed and copied.

    They are written where the copy would put them instead. A stack arrives as a concatenation and a view.
    """
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        chain = [copy]
        for targets in ([aten.permute.default], _VIEWS, [aten.cat.default]):
            if (earlier := chain[-1].args[0]).target not in targets or len(earlier.users) > 1:
                break
            chain.append(earlier)
        if len(chain) < 4 or not copy.meta["val"].is_contiguous():
            continue
        _, transposed, stacked, joined = chain
        (pieces, *dimension), order = joined.args, transposed.args[1]
        fits = (_same_shape(_shape(stacked), (len(pieces), *_shape(each))) for each in pieces)
        if any(dimension) or joined.kwargs or 0 not in order or not all(fits):
            continue
        with graph.inserting_before(copy):
            raised = [_added(graph, aten.unsqueeze.default, each, 0) for each in pieces]
            placed = [_added(graph, aten.permute.default, each, order) for each in raised]
            direct = graph.call_function(aten.cat.default, (placed, order.index(0)))
        direct.meta = dict(copy.meta)
        copy.replace_all_uses_with(direct)
        for node in chain:
            graph.erase_node(node)


def _added(graph: fx.Graph, operator: Any, source: fx.Node, argument: Any) -> fx.Node:
    node = graph.call_function(operator, (source, argument))
    node.meta = source.meta | {"val": operator(source.meta["val"], argument)}
    return node


def _viewed(node: fx.Node) -> fx.Node:
    return _viewed(node.all_input_nodes[0]) if node.target in _VIEWS else node


def _shape(node: fx.Node) -> Any:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


def _same_shape(one: Any, other: Any) -> bool:
    return len(one) == len(other) and statically_known_true(sym_eq(one, other))

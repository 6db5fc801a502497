"""Replaces each group of elementwise nodes with one call of a chain."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.fx import Graph, Node, map_arg

from ... import _C
from .. import _operators
from ._groups import Grouping
from ._steps import Kind, Step, step_for
from ._traced import order_of, value_of

_NAMED_OPERATORS = 6


def fuse(graph: Graph, claimed: Collection[str]) -> None:
    """Fuses the graph in place. `claimed` are the families of operators that must stay as they are."""
    steps = {node: step for node in graph.nodes if (step := step_for(node, claimed))}
    _give_each_user_its_constants(graph, steps)
    grouping = Grouping(graph, steps)
    end = graph.output_node()
    for group in grouping.groups():
        if len(group.nodes) > 1:
            inputs, outputs = grouping.inputs(group.nodes), grouping.outputs(group.nodes)
            with graph.inserting_before(end):
                _replace(graph, group.nodes, inputs, outputs, steps)
        elif group.nodes[0] is not end:
            end.prepend(group.nodes[0])


def _give_each_user_its_constants(graph: Graph, steps: dict[Node, Step]) -> None:
    """Copies a node that fills a number for each of its users. Shared between groups, it would have to be stored."""
    for node, step in list(steps.items()):
        if step.kind == Kind.FILL and not step.borrows_a_shape:
            for user in [user for user in node.users if user in steps][1:]:
                with graph.inserting_before(user):
                    copy = graph.node_copy(node)
                steps[copy] = step
                _change_input(user, node, copy, steps)


def _change_input(user: Node, old: Node, new: Node, steps: Mapping[Node, Step]) -> None:
    user.replace_input_with(old, new)
    if user in steps:
        steps[user].arguments = [new if argument is old else argument for argument in steps[user].arguments]


def _replace(
    graph: Graph, nodes: list[Node], inputs: list[Node], outputs: list[Node], steps: Mapping[Node, Step]
) -> None:
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}
    chain = _C.fusion.Chain(
        _name_for([steps[node] for node in nodes]),
        [steps[node].native(numbers) for node in nodes],
        [(nodes.index(node), order_of(value_of(node))) for node in outputs],
    )
    one_by_one = _interpreter(nodes, numbers, outputs)

    def fused(*values: Any) -> Any:
        return chain.run(values) or one_by_one(values)

    call = graph.call_function(fused, tuple(inputs))
    for index, node in enumerate(outputs):
        result = graph.call_function(operator.getitem, (call, index))
        result.meta["val"] = value_of(node)
        for user in [user for user in node.users if user not in numbers]:
            _change_input(user, node, result, steps)
    for node in reversed(nodes):
        graph.erase_node(node)


def _name_for(steps: list[Step]) -> str:
    """What profiles call the chain, such as `fused(mul, add, tanh)`."""
    names = list(dict.fromkeys(_operators.family(step.operator.name().replace("prims::", "")) for step in steps))
    shown = names if len(names) <= _NAMED_OPERATORS else [*names[: _NAMED_OPERATORS - 2], "...", names[-1]]
    return f"fused({', '.join(shown)})"


def _interpreter(nodes: list[Node], numbers: Mapping[Node, int], outputs: list[Node]) -> Callable[..., list[Any]]:
    """Runs the operators as eager mode does, for a call that the chain declines. It raises their errors."""
    calls: list[Any] = [(node.target, node.args, node.kwargs) for node in nodes]

    def run(inputs: tuple[Any, ...]) -> list[Any]:
        values = list(inputs)
        for function, *arguments in calls:
            args, kwargs = map_arg(arguments, lambda node: values[numbers[node]])
            values.append(function(*args, **kwargs))
        return [values[numbers[node]] for node in outputs]

    return run

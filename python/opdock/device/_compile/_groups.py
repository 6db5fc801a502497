"""Gathers a graph's steps into groups that each fit one program, and finds an order in which the groups can run."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ... import _C
from ._steps import Kind, Step
from ._traced import base_of, is_on_device, value_of

# Steps that only share an input are joined if they are this near. Moving one further would keep its result for long.
_NEAR = 32


@dataclasses.dataclass(eq=False)
class Group:
    # In an order in which they can run.
    nodes: list[Node]
    # What must run before it.
    needs: set[Node]
    position: int
    # Nothing moves past an operator with side effects, so each of those starts a new section.
    section: int


def _is_plain_computation(node: Node) -> bool:
    """False for what must keep its order, such as random operators, collectives and users' operators."""
    if isinstance(node.target, OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return node.target.namespace in ("aten", "prims") and not is_random
    return node.op != "call_function" or getattr(node.target, "__module__", "") in ("_operator", "math", "torch")


def _has_side_effects(node: Node) -> bool:
    is_copy = node.target is torch.ops.aten.copy_.default
    return node.op == "call_function" and not is_copy and node.is_impure(impure_random=False)


class Grouping:
    """A graph's nodes in groups. At first each node is one, and nodes without a step stay alone."""

    def __init__(self, graph: Graph, steps: Mapping[Node, Step]) -> None:
        self._steps = dict(steps)
        self._group_of: dict[Node, Group] = {}
        # None where a group has left.
        self._order: list[Group | None] = []
        section = 0
        last_in_order: list[Node] = []
        for position, node in enumerate(graph.nodes):
            section += _has_side_effects(node)
            group = Group([node], set(node.all_input_nodes), position, section)
            if not _is_plain_computation(node):
                group.needs.update(last_in_order)
                last_in_order = [node]
            self._group_of[node] = group
            self._order.append(group)
        self._order_around_writes(graph)
        for candidates in (self._producers_and_users, self._users_of_one_tensor):
            # A group that had too many outputs may have fewer once it has grown.
            while self._join_each(candidates()):
                pass

    def groups(self) -> list[Group]:
        return [group for group in self._order if group is not None]

    def inputs(self, nodes: list[Node]) -> list[Node]:
        inside = set(nodes)
        return list(dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in inside))

    def outputs(self, nodes: list[Node]) -> list[Node]:
        inside = set(nodes)
        return [node for node in nodes if self._steps[node].kind == Kind.WRITE or not inside.issuperset(node.users)]

    def _order_around_writes(self, graph: Graph) -> None:
        """Keeps each copy into an input that the program changed in its place among the readers of that input."""
        users = collections.defaultdict(list)
        for node in graph.nodes:
            for base in {base_of(it) for it in node.all_input_nodes if node.op != "output"}:
                users[base].append(node)
        for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            others = users[base_of(write)]
            earlier, later = others[: others.index(write)], others[others.index(write) + 1 :]
            self._group_of[write].needs.update(earlier)
            for node in later:
                self._group_of[node].needs.add(write)
            # A program loads everything before it stores anything.
            if later:
                self._steps.pop(write, None)

    def _producers_and_users(self) -> Iterator[tuple[Node, Node]]:
        for user in self._steps:
            yield from ((producer, user) for producer in user.all_input_nodes if producer in self._steps)

    def _users_of_one_tensor(self) -> Iterator[tuple[Node, Node]]:
        for node in self._group_of:
            if is_on_device(value_of(node)) and value_of(node).dim() > 0:
                for first, second in itertools.pairwise(user for user in node.users if user in self._steps):
                    if abs(self._group_of[first].position - self._group_of[second].position) <= _NEAR:
                        yield first, second

    def _join_each(self, pairs: Iterator[tuple[Node, Node]]) -> int:
        """Tries every pair, and gives how many were joined."""
        return sum(self._join(one, other) for one, other in pairs)

    def _join(self, one: Node, other: Node) -> bool:
        """Makes one group of the two nodes' groups, and says whether it could."""
        first, second = sorted((self._group_of[one], self._group_of[other]), key=lambda group: group.position)
        if first is second or first.section != second.section:
            return False
        if not self._can_share_a_loop(first, second) or not self._fits_a_program(first.nodes + second.nodes):
            return False
        independent, dependent = self._split_between(first, second)
        if any(not second.needs.isdisjoint(group.nodes) for group in dependent):
            return False
        second.nodes = first.nodes + second.nodes
        second.needs |= first.needs
        self._group_of |= dict.fromkeys(first.nodes, second)
        placed = [*independent, second, *dependent]
        start, end = first.position, second.position + 1
        self._order[start:end] = [*[None] * (end - start - len(placed)), *placed]
        for position, group in enumerate(placed, end - len(placed)):
            group.position = position
        return True

    def _split_between(self, first: Group, second: Group) -> tuple[list[Group], list[Group]]:
        """The groups between the two that can run before `first`, and those that cannot."""
        independent, dependent = [], []
        waited_for = set(first.nodes)
        for group in filter(None, self._order[first.position + 1 : second.position]):
            if group.needs.isdisjoint(waited_for):
                independent.append(group)
            else:
                dependent.append(group)
                waited_for.update(group.nodes)
        return independent, dependent

    def _can_share_a_loop(self, first: Group, second: Group) -> bool:
        """Whether one launch can compute both. A group's last step has its shape, and is its reduction, if any."""
        steps = [self._steps[node] for node in first.nodes]
        last = self._steps[second.nodes[-1]]
        if steps[-1].reduces:
            return False
        is_broadcast = steps[-1].shape != last.shape
        if not is_broadcast and not last.reduces:
            return True
        # All outputs of a program have one shape, so nothing of `first` can be stored.
        if not set(self.outputs(first.nodes + second.nodes)).isdisjoint(first.nodes):
            return False
        if last.reduces and any(step.borrows_a_shape for step in steps):
            return False
        # Along a broadcast dimension it is computed again for each element.
        return not (is_broadcast and any(step.cost.has_function for step in steps))

    def _fits_a_program(self, nodes: list[Node]) -> bool:
        costs = [self._steps[node].cost for node in nodes]
        return bool(
            sum(cost.instructions for cost in costs) <= _C.fusion.MAX_INSTRUCTIONS
            and sum(cost.integers for cost in costs) <= _C.fusion.MAX_SCALARS
            and sum(cost.reals for cost in costs) <= _C.fusion.MAX_SCALARS
            and sum(is_on_device(value_of(node)) for node in self.inputs(nodes)) <= _C.fusion.MAX_INPUTS
            and len(self.outputs(nodes)) <= _C.fusion.MAX_OUTPUTS
        )

"""Write a graph out as a Python function that calls NumPy.

Broadcasting keeps what depends on parameters alone out of the loop over rows. A branch of a
`where` that no row takes is skipped, with all that only it needs.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mlefit._backend.quadrature.means import Densities, log_mass_and_means
from mlefit._backend.searches import least_root
from mlefit._base import Array
from mlefit._trace.graph import QUADRATURE, Node, ancestry, substitute
from mlefit._trace.operations import OPERATIONS, dtype_of

Program = Callable[..., tuple[Any, ...]]

# On single numbers, operators are ten times as quick as the functions that they stand for.
_OPERATORS = {
    **{"add": "+", "plus": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_NAMES = {f"{op}_": operation.numpy for op, operation in OPERATIONS.items()}


def _sides(test: Array) -> tuple[bool, bool]:
    """Whether a test passes anywhere, and whether it fails anywhere."""
    passes = int(np.count_nonzero(test))
    return passes > 0, passes < test.size


def _branches(node: Node) -> bool:
    # A sum over quadrature nodes needs their axis, which one branch alone may lack.
    return node.op == "where" and not node.reads & QUADRATURE


def _conditions(steps: list[Node], outputs: Sequence[Node], tests: dict[Node, int]) -> dict:
    """For each node, as bits, the sides of tests that every use of it lies on."""
    found = dict.fromkeys(outputs, 0)
    for node in reversed(steps):
        for position, operand in enumerate(node.operands):
            bits = found[node]
            if position and _branches(node):
                bits |= position << 2 * tests[node.operands[0]]
            found[operand] = found.get(operand, bits) & bits
    return found


@lru_cache(maxsize=1024)
def program(inputs: tuple[Node, ...], outputs: tuple[Node, ...]) -> Program:
    """A function from NumPy values of the inputs to those of the outputs."""
    names = {node: f"input{k}" for k, node in enumerate(inputs)}
    namespace: dict[str, Any] = {**_NAMES, "sides": _sides}
    steps = []
    for node in ancestry(outputs, lambda node: () if node in names else node.operands):
        if node.op in ("constant", "nodes"):
            names[node] = f"constant{len(namespace)}"
            value = dtype_of(node.kind)(node.detail)
            namespace[names[node]] = value[:, None, None] if node.op == "nodes" else value
        elif node not in names:
            steps.append(node)
    branching = dict.fromkeys(node.operands[0] for node in steps if _branches(node))
    tests = {test: k for k, test in enumerate(branching)}
    conditions = _conditions(steps, outputs, tests)
    last_use = {operand: node for node in steps for operand in node.operands}
    kept, spare = {*names, *outputs}, []

    def flags(test: Node) -> str:
        return f"side{2 * tests[test]}, side{2 * tests[test] + 1}"

    lines = [f"def run({', '.join(f'input{k}' for k in range(len(inputs)))}):"]
    lines += [
        f" {flags(test)} = " + (f"sides({names[test]})" if test in names else "False, False")
        for test in tests
    ]
    guard, results = 0, dict[Node, str]()
    for count, node in enumerate(steps):
        if conditions[node] != guard and (guard := conditions[node]):
            sides = (f"side{k}" for k in range(guard.bit_length()) if guard >> k & 1)
            lines.append(f" if {' and '.join(sides)}:")
        operands = [names[operand] for operand in node.operands]
        if node.op == "root":
            gap = program(node.detail.inputs, (node.detail.gap,))
            namespace[f"search{count}"] = partial(least_root, gap, node.detail.discrete)
            expression = f"search{count}({', '.join(operands)})"
        elif node.op == "integral":  # with all its means, in one go
            means = [step for step in steps if step.op == "mean" and step.operands[0] is node]
            results |= {mean: f"results{count}[{k}]" for k, mean in enumerate(means, 1)}
            namespace[f"integral{count}"] = _integrator(node, means)
            expression = f"(results{count} := integral{count}({', '.join(operands)}))[0]"
        else:
            expression = results.get(node) or _expression(node, operands, tests)
        # Reusing a name frees its array while the memory is still in the core's cache.
        finished = dict.fromkeys(o for o in node.operands if last_use[o] is node and o not in kept)
        spare += [names[operand] for operand in finished]
        name = names[node] = spare.pop() if spare else f"value{count}"
        lines.append(f"{'  ' if guard else ' '}{name} = {expression}")
        if node in tests:
            lines[-1] += f"; {flags(node)} = sides({name})"
    lines.append(f" return ({''.join(names[node] + ', ' for node in outputs)})")
    exec("\n".join(lines), namespace)  # the text holds this module's names and plain numbers only
    return namespace["run"]


def _integrator(node: Node, means: list[Node]) -> Callable[..., Array]:
    own = node.detail
    density, *functions = substitute(
        [own.log_density, *(mean.detail.function for mean in means)], {}, settle=True
    )
    programs = program(own.inputs, (density,)), program(own.inputs, tuple(functions))
    return partial(log_mass_and_means, Densities(*programs, len(means), own.discrete, own.marks))


def _expression(node: Node, operands: list[str], tests: dict[Node, int]) -> str:
    if node.op in _OPERATORS:
        return f" {_OPERATORS[node.op]} ".join(operands)
    if node.op == "neg":
        return f"-{operands[0]}"
    detail = [] if node.detail is None else [repr(node.detail)]
    call = f"{node.op}_({', '.join([*operands, *detail])})"
    if not _branches(node):
        return call
    side = 2 * tests[node.operands[0]]
    return f"({call} if side{side + 1} else {operands[1]}) if side{side} else {operands[2]}"

"""Finds what a Triton kernel does to memory, from its IR.

An argument is only read if every use of every pointer that derives from it is a known read or known arithmetic. So an
op that is not named here counts as a write, and as one that may not repeat its bits.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
# Atomics and tt.descriptor_reduce are left out, since their order varies.
_STORES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
# Their results point into whatever their operands point into.
_ARITHMETIC = {
    "arith.select",
    "tt.addptr",
    "tt.advance",
    "tt.bitcast",
    "tt.broadcast",
    "tt.cat",
    "tt.expand_dims",
    "tt.gather",
    "tt.join",
    "tt.make_tensor_descriptor",
    "tt.make_tensor_ptr",
    "tt.reshape",
    "tt.splat",
    "tt.split",
    "tt.trans",
    "tt.unsplat",
    "ub.poison",
}
# PTX that touches memory, or asks where or when it runs. Some of it is declared pure, even in Triton's own library.
_IMPURE_PTX = re.compile(r"\b(ldu?|st|atom|red|cp|multimem)\.|%(smid|warpid|gridid|clock|globaltimer)")


@dataclass(frozen=True)
class Effects:
    written: frozenset[str]
    # The arguments whose address the kernel stores or turns into an integer. It may be used after the launch.
    escaped: frozenset[str]
    # Whether a second launch gives the same bits, and touches nothing but the arguments.
    repeats: bool


# A pointer, a tensor of pointers or a descriptor is known by its id. Any other value is None.
_Values = list[int | None]


@dataclass
class _Block:
    arguments: _Values
    ops: list["_Op"] = field(default_factory=list)


@dataclass
class _Op:
    name: str
    operands: _Values
    results: _Values
    regions: list[list[_Block]]
    is_pure: bool
    callee: str = ""
    successor: int = 0  # of a cf.br, among its region's blocks


def _pointers_among(values: Iterable[Any]) -> _Values:
    return [value.id() if re.search(r"!tt\.ptr|tensordesc", str(value.get_type())) else None for value in values]


def _is_pure(op: Any) -> bool:
    match op.get_name():
        case "tt.elementwise_inline_asm":
            return bool(op.get_bool_attr("pure")) and not _IMPURE_PTX.search(op.get_str_attr("asm_string"))
        case "tt.extern_elementwise":
            return bool(op.get_bool_attr("pure"))
        case "tt.load":
            return not op.get_bool_attr("isVolatile")
    return True


def _functions_in(module: Any) -> dict[str, list[_Block]]:
    """The bindings offer only a walk that visits an op after those inside it."""
    functions: dict[str, list[_Block]] = {}
    regions: defaultdict[int, dict[int, _Block]] = defaultdict(dict)
    branches: list[_Op] = []

    def visit(op: Any) -> None:
        name = op.get_name()
        inner = [list(regions[op.get_region(i).id()].values()) for i in range(op.get_num_regions())]
        if name == "tt.func":
            functions[op.get_str_attr("sym_name")] = inner[0]
        if name in ("tt.func", "builtin.module"):
            return
        operands = _pointers_among(map(op.get_operand, range(op.get_num_operands())))
        results = _pointers_among(map(op.get_result, range(op.get_num_results())))
        found = _Op(name, operands, results, inner, _is_pure(op))
        if name == "tt.call":
            found.callee = op.get_flat_symbol_ref_attr("callee")
        if name == "cf.br":
            branches.append(found)
        block = op.get_block()
        blocks = regions[block.get_parent().id()]
        if block.id() not in blocks:
            blocks[block.id()] = _Block(_pointers_among(map(block.get_argument, range(block.get_num_arguments()))))
        blocks[block.id()].ops.append(found)

    module.walk(visit)
    if branches:  # Only the text says where they go.
        labels = re.findall(r"^\s*cf\.br \^bb(\d+)", module.str_nodebug(), re.MULTILINE)
        for branch, label in zip(branches, labels, strict=True):
            branch.successor = int(label)
    return functions


class _Function:
    """What one function does with its parameters, by position. Each call applies that to its own operands."""

    def __init__(self, body: list[_Block], module: "_Module") -> None:
        self._module = module
        self._sources: defaultdict[int | None, set[int | None]] = defaultdict(set)
        self._written: _Values = []
        self._escaped: _Values = []
        self.parameters = body[0].arguments
        self.repeats = True
        returns = self._follow_region(body, "tt.return")
        self.written = self._origins(self._written)
        self.escaped = self._origins(self._escaped)
        self.returned = [self._origins(values) for values in zip(*returns, strict=True)]

    def _origins(self, values: Iterable[int | None]) -> list[int]:
        reached = set(values) - {None}
        frontier = list(reached)
        while frontier:
            new = self._sources[frontier.pop()] - reached - {None}
            reached |= new
            frontier += new
        return [position for position, parameter in enumerate(self.parameters) if parameter in reached]

    def _flow(self, sources: _Values, *targets: _Values) -> None:
        for each in targets:
            for source, target in zip(sources, each, strict=True):
                self._sources[target].add(source)

    def _follow_region(self, blocks: list[_Block], terminator: str | None) -> list[_Values]:
        """Returns the operands of each such terminator."""
        leaving = []
        for block in blocks:
            for op in block.ops:
                if op.name == terminator:
                    leaving.append(op.operands)
                elif op.name == "cf.br":
                    self._flow(op.operands, blocks[op.successor].arguments)
                else:
                    self._follow(op)
        return leaving

    def _follow(self, op: _Op) -> None:
        self.repeats &= op.is_pure
        if op.name in _ARITHMETIC:
            for result in op.results:
                self._sources[result].update(op.operands)
        elif op.name in _READS:
            self.repeats &= not any(op.results)  # a pointer from memory may lead anywhere
        elif op.name in _STORES:
            self._written.append(op.operands[0])
            self._let_escape(op.operands[1:])
        elif op.name == "tt.ptr_to_int":
            self._let_escape(op.operands)
        elif op.name == "tt.call":
            self._follow_call(op)
        elif op.name == "scf.if":
            for region in op.regions:
                for yielded in self._follow_region(region, "scf.yield"):
                    self._flow(yielded, op.results)
        elif op.name == "scf.for":
            (body,) = op.regions
            # The bounds and the step come before the carried values; in the body, the induction variable does.
            for carried in [op.operands[3:], *self._follow_region(body, "scf.yield")]:
                self._flow(carried, body[0].arguments[1:], op.results)
        elif op.name == "scf.while":
            before, after = op.regions
            for carried in [op.operands, *self._follow_region(after, "scf.yield")]:
                self._flow(carried, before[0].arguments)
            for _condition, *passed in self._follow_region(before, "scf.condition"):
                self._flow(passed, after[0].arguments, op.results)
        else:
            self._written += op.operands
            self.repeats &= not any(op.operands + op.results)
            for region in op.regions:
                self._follow_region(region, None)

    def _follow_call(self, op: _Op) -> None:
        callee = self._module[op.callee]
        self.repeats &= callee.repeats
        self._written += [op.operands[position] for position in callee.written]
        self._escaped += [op.operands[position] for position in callee.escaped]
        for result, positions in zip(op.results, callee.returned, strict=True):
            self._sources[result].update(op.operands[position] for position in positions)

    def _let_escape(self, values: _Values) -> None:
        self._written += values
        self._escaped += values
        self.repeats &= not any(values)


class _Module(dict[str, _Function]):
    def __init__(self, module: Any) -> None:
        self._bodies = _functions_in(module)

    def __missing__(self, name: str) -> _Function:
        self[name] = _Function(self._bodies.pop(name), self)  # Recursion finds no body, and so ends the analysis.
        return self[name]


def is_pointer(type_name: object) -> bool:
    """Of a type in a kernel's signature."""
    return isinstance(type_name, str) and type_name.startswith(("*", "tensordesc"))


def effects_of(
    function: JITFunction, signature: Mapping[str, Any], constants: Mapping[str, Any], target: GPUTarget, num_warps: int
) -> Effects | None:
    """It holds for any values of the arguments that are not constants. It is None if the IR cannot be had or read."""
    names = [name for name in function.arg_names if name not in constants and is_pointer(signature.get(name))]
    try:
        backend = make_backend(target)
        # Fusion does not touch this IR, and Triton warns if it is left open.
        options = backend.parse_options({"num_warps": num_warps, "enable_fp_fusion": False})
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        module = ASTSource(function, dict(signature), dict(constants)).make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        kernel = _Module(module)[module.get_entry_func_name()]
        positions = [position for position, parameter in enumerate(kernel.parameters) if parameter is not None]
        name_at = dict(zip(positions, names, strict=True))
    except Exception:  # The launch itself reports a kernel that does not compile.
        return None
    written, escaped = (frozenset(name_at[position] for position in each) for each in (kernel.written, kernel.escaped))
    return Effects(written, escaped, kernel.repeats)

"""The text of an exported kernel's header."""

import re
from collections.abc import Iterable, Iterator

from tilery import __version__, codegen
from tilery.api.export.interface import Interface
from tilery.api.export.names import parameter_names
from tilery.codegen import exporting
from tilery.formats import pointer, tf32
from tilery.ir import Function
from tilery.ir.nvidia_rules import TensorMap, cluster_size, tensor_maps

_TYPES = {"i64": "int64_t ", "i32": "int32_t ", "f32": "float ", "f64": "double "}
# As the CUDA driver numbers the types of a tensor map. Only tf32 is converted; the rest are moved as bits.
_MAP_TF32 = 11
_MAP_WIDTHS = {1: 0, 2: 1, 4: 2, 8: 4}


def for_cpu(name: str, function: Function, interface: Interface, uses_amx: bool) -> str:
    params, macro = _parameters(function, interface), name.upper()
    listed = ", ".join(params.values())
    refusal = [f"It asks Linux for the use of AMX by itself, and returns {exporting.NO_AMX} if that is refused."]
    body = [
        *_comment(
            "Runs on the calling thread, and is safe to call from several at once.",
            f"Returns 0 on success, or {exporting.NO_MEMORY} if scratch memory cannot be allocated.",
            *refusal * uses_amx,
        ),
        f"int {name}({listed});",
        "",
        *_comment(
            "To use your own threads or memory, run every program from 0 to the count, in any order.",
            f"Each call runs programs first to stop - 1, and needs {macro}_SCRATCH_BYTES of its own, aligned to 128.",
        ),
        f"#define {macro}_SCRATCH_BYTES {exporting.scratch_bytes(function)}",
        _count(name, params),
        f"int {name}_part({listed}, void *scratch, int64_t first, int64_t stop);",
    ]
    needs = f"It needs a CPU with {', '.join(function.target.features)}, and does not check for one."
    return _header(name, function, interface, [needs], body)


def for_gpu(name: str, function: Function, interface: Interface, size: int) -> str:
    params, macro, is_amd = _parameters(function, interface), name.upper(), function.target.architecture == "amd"
    api, dynamic = "hipModule" if is_amd else "cuModule", codegen.launch_scratch(function)
    maps, cluster = tensor_maps(function), cluster_size(function)
    arguments = [*params.values(), *(f"CUtensorMap map{at}" for at in range(len(maps)))]
    body = [
        *_comment(f"{'A code object' if is_amd else 'A cubin'} for {api}LoadData, and its entry point."),
        f"#define {macro}_BINARY_BYTES {size}",
        f"extern const unsigned char {name}_binary[{macro}_BINARY_BYTES];",
        f'#define {macro}_ENTRY "{function.name}"',
        "",
        *_comment("The entry point's arguments, in order:", f"({', '.join(arguments)})"),
        f"#define {macro}_ARGUMENT_COUNT {len(arguments)}",
        "",
        *_comment("The grid, in workgroups, and the threads of each. Both have one dimension."),
        *([] if interface.programs is None else [f"#define {macro}_GRID {interface.programs}"]),
        _count(name, params),
        *_comment("Workgroups loop over the tiles, so any smaller grid works. One for each multiprocessor is fastest.")
        * any(op.name == "programs" for op in function.body.walk()),
        f"#define {macro}_BLOCK {function.threads}",
        *_comment(f"The grid must be a multiple of {cluster}, since workgroups run in clusters.") * (cluster > 1),
        "",
        *_comment(
            "Shared memory in all, and the dynamic part, which the launch must ask for.",
            *["First set CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES to that part."] * bool(dynamic),
        ),
        f"#define {macro}_SHARED_BYTES {function.scratch_bytes}",
        f"#define {macro}_DYNAMIC_SHARED_BYTES {dynamic}",
    ]
    if interface.finishers:
        body += ["", *_comment("K is split. Launch it again on the same stream, with this grid, to add up the parts.")]
        body += [f"#define {macro}_FINISHING_GRID {interface.finishers}"]
        body += [f"#define {macro}_WORKSPACE_BYTES {interface.workspace_bytes}"]
    for at, (param, map) in enumerate(maps):
        body += ["", *_tensor_map(f"{macro}_MAP{at}", f"map{at}", list(params)[param], map)]
    return _header(name, function, interface, ["Pointers are to the GPU's memory, aligned to 128 bytes."], body)


def _tensor_map(macro: str, name: str, array: str, map: TensorMap) -> Iterator[str]:
    yield from _comment(
        f"Make {name} with cuTensorMapEncodeTiled, from these and the address of {array} plus {macro}_START bytes.",
        "Its element strides are 1, and it has no interleaving and no fill.",
    )
    yield f"#define {macro}_START {map.start}"
    yield f"#define {macro}_TYPE {_MAP_TF32 if map.format is tf32 else _MAP_WIDTHS[map.format.bytes]}"
    yield f"#define {macro}_RANK {len(map.shape)}"
    for part, numbers in (("SHAPE", map.shape), ("STRIDES", map.strides or (0,)), ("BOX", map.box)):
        yield f"#define {macro}_{part} {{{', '.join(str(each) for each in numbers)}}}"
    yield f"#define {macro}_SWIZZLE {(map.swizzle // 32).bit_length()}"


def _parameters(function: Function, interface: Interface) -> dict[str, str]:
    """Each one's declaration, by its name in C."""
    names = parameter_names(function.param_names, ("scratch", "first", "stop"))
    declarations = {}
    for name, own, param in zip(names, function.param_names, function.body.params, strict=True):
        format, address = param.type.format, "void *" if own in interface.written else "const void *"
        declarations[name] = (address if format is pointer else _TYPES[format.name]) + name
    return declarations


def _count(name: str, params: dict[str, str]) -> str:
    integers = ", ".join(each for each in params.values() if each.startswith(_TYPES["i64"]))
    return f"int64_t {name}_programs({integers or 'void'});"


def _header(name: str, function: Function, interface: Interface, needs: list[str], body: list[str]) -> str:
    pairs = zip(_parameters(function, interface), function.param_names, strict=True)
    meanings = [f"  {shown:<10} {interface.meanings[own]}" for shown, own in pairs if own in interface.meanings]
    lines = [
        *_comment(
            f"{interface.summary}, for {function.target.name}. Made by Tilery {__version__}.",
            *("", *meanings, ""),
            "Arrays are row-major and dense. One that is written must overlap no other.",
            *needs,
        ),
        *(f"#ifndef TILERY_{name}_H", f"#define TILERY_{name}_H", "", "#include <stdint.h>", ""),
        *_in_cpp('extern "C" {'),
        *("", *body, ""),
        *_in_cpp("}"),
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _in_cpp(line: str) -> Iterable[str]:
    return "#ifdef __cplusplus", line, "#endif"


def _comment(*lines: str) -> list[str]:
    """Whatever could end the comment or its line is blanked, so that users' text stays text."""
    first, *rest = (re.sub(r"[^ -~]|[/\\?]", " ", line) for line in lines)
    return [f"/* {first}", *(f" * {line}".rstrip() for line in rest), " */"] if rest else [f"/* {first} */"]

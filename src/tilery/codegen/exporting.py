"""LLVM for an object that C programs link: a kernel, or a GPU's binary, and the functions around it."""

from collections.abc import Sequence
from dataclasses import replace

from tilery.catalog import Target
from tilery.codegen.emitter import EMITTERS, to_llvm
from tilery.codegen.platforms import PLATFORMS
from tilery.codegen.writer import Operand, Writer, llvm_type
from tilery.ir import Function, Value
from tilery.ir.evaluation import grid_operations

NO_MEMORY, NO_AMX = 1, 2
_ALIGNMENT = 128

# A process must ask Linux before it touches a tile. The answer is remembered if it is yes.
_ASK_FOR_AMX = """@tilery.permitted = internal global i8 0
declare i64 @syscall(i64, ...)
define internal i1 @tilery.permit() nounwind {{
entry:
  %known = load atomic i8, ptr @tilery.permitted monotonic, align 1
  %is.known = icmp ne i8 %known, 0
  br i1 %is.known, label %done, label %ask
ask:
  %answer = call i64 (i64, ...) @syscall(i64 {}, i64 {}, i64 {})
  %granted = icmp eq i64 %answer, 0
  %flag = zext i1 %granted to i8
  store atomic i8 %flag, ptr @tilery.permitted monotonic, align 1
  br label %done
done:
  %result = phi i1 [true, %entry], [%granted, %ask]
  ret i1 %result
}}"""


def for_cpu(function: Function, name: str, programs: Value, amx_request: Sequence[int] = ()) -> str:
    """`name` runs it all. `name_programs` and `name_part` let a caller bring threads and scratch memory."""
    kernel = to_llvm(replace(function, name="kernel")).replace("void @kernel(", "internal void @tilery.kernel(")
    params = [Operand(llvm_type(each.type), f"%p{at}") for at, each in enumerate(function.body.params)]
    parts = [kernel, _programs(function, name, programs, function.target), _part(name, params, bool(amx_request))]
    parts.append(_whole(function, name, params))
    return "\n".join([*parts, _ASK_FOR_AMX.format(*amx_request) if amx_request else "", ""])


def for_gpu(function: Function, name: str, programs: Value, binary: bytes, host: Target) -> str:
    """A module for `host` that holds `name_binary`, and `name_programs`."""
    text = "\\" + binary.hex("\\")
    return (
        f'target triple = "{PLATFORMS[host.architecture].triple}"\n'
        f'@{name}_binary = constant [{len(binary)} x i8] c"{text}", align 64\n'
        f"{_programs(function, name, programs, host)}\n"
    )


def _integers(function: Function) -> list[int]:
    return [at for at, each in enumerate(function.body.params) if each.type.format.name == "i64"]


def _programs(function: Function, name: str, programs: Value, host: Target) -> str:
    out = Writer(host)
    out.operands = {function.body.params[at]: Operand("i64", f"%p{at}") for at in _integers(function)}
    header = f"define i64 @{name}_programs({_listed([*out.operands.values()])}) nounwind {{"
    for op in grid_operations(function):
        result = EMITTERS[op.name](out, op)
        assert result
        out.operands[op.results[0]] = result
    return "\n".join([header, "entry:", *out.lines, f"  ret {out[programs]}", "}"])


def _part(name: str, params: list[Operand], asks: bool) -> str:
    slots = "".join(
        f"  %slot{at} = getelementptr i64, ptr %block, i64 {at}\n  store {param}, ptr %slot{at}\n"
        for at, param in enumerate(params)
    )
    ask = "  %may = call i1 @tilery.permit()\n  br i1 %may, label %run, label %refused\n"
    return f"""define i32 @{name}_part({_listed(params)}, ptr %scratch, i64 %first, i64 %stop) nounwind {{
entry:
  %block = alloca [{len(params)} x i64]
{slots}{ask if asks else "  br label %run"}
run:
  call void @tilery.kernel(ptr %block, ptr %scratch, i64 %first, i64 %stop)
  ret i32 0
refused:
  ret i32 {NO_AMX}
}}"""


def scratch_bytes(function: Function) -> int:
    return max(function.scratch_bytes, _ALIGNMENT)


def _whole(function: Function, name: str, params: list[Operand]) -> str:
    return f"""declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
define i32 @{name}({_listed(params)}) nounwind {{
entry:
  %scratch = call ptr @aligned_alloc(i64 {_ALIGNMENT}, i64 {scratch_bytes(function)})
  %lacks = icmp eq ptr %scratch, null
  br i1 %lacks, label %failed, label %run
run:
  %programs = call i64 @{name}_programs({_listed([params[at] for at in _integers(function)])})
  %status = call i32 @{name}_part({_listed(params)}, ptr %scratch, i64 0, i64 %programs)
  call void @free(ptr %scratch)
  ret i32 %status
failed:
  ret i32 {NO_MEMORY}
}}"""


def _listed(operands: Sequence[Operand]) -> str:
    return ", ".join(map(str, operands))

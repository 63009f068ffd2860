"""The IR as text, for people to read."""

from collections.abc import Iterable

from tilery.ir.nodes import Block, Function, Op, Value


def _says_nothing(op: Op) -> bool:
    return op.name == "store" and op.detail.promised == 1


def format_function(function: Function) -> str:
    names = {value: f"%{name}" for name, value in zip(function.param_names, function.body.params, strict=True)}
    lines: list[str] = []

    def used(values: Iterable[Value]) -> str:
        return ", ".join(names.get(each, "%?") if each.literal is None else repr(each.literal) for each in values)

    def defined(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(each, f'%{len(names)}')}: {each.type}" for each in values)

    def add_block(block: Block, indent: str) -> None:
        for op in block.ops:
            results = f"{defined(op.results)} = " if op.results else ""
            detail = "" if op.detail is None or _says_nothing(op) else f"[{op.detail}]"
            line = f"{indent}{results}{op.name}{detail} {used(op.operands)}".rstrip()
            if op.body is None:
                lines.append(line)
                continue
            lines.append(f"{line} ({defined(op.body.params)}) {{" if op.body.params else f"{line} {{")
            add_block(op.body, indent + "  ")
            lines.append(indent + "}")
        if block.yields:
            lines.append(f"{indent}yield {used(block.yields)}")

    kind = "kernel" if function.is_kernel else "function"
    scratch = f" scratch {function.scratch_bytes}" if function.scratch_bytes else ""
    scratch += f" waves {function.waves}" if function.waves > 1 else ""
    lines.append(f"{kind} {function.name}({defined(function.body.params)}) on {function.target.name}{scratch} {{")
    add_block(function.body, "  ")
    return "\n".join([*lines, "}", ""])

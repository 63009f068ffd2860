"""An instruction's facts as plain data, and that data as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilery.api.places import table
from tilery.asm import Statement
from tilery.catalog import Instruction, Support, Target, lookup
from tilery.catalog.formulas import formulas
from tilery.catalog.models import model

_UNITS_TOGETHER = 4  # SIMDs in a CDNA compute unit, or in an RDNA workgroup processor


def summary(record: Instruction, target: Target) -> dict[str, Any]:
    """What a list of instructions shows of each."""
    siblings = lookup.mnemonics(target)[record.name]
    return {
        **{fact: getattr(record, fact) for fact in ("name", "m", "n", "k", "blocks", "lanes", "sparse", "cycles")},
        **{side.lower(): record.operands[side].format.name for side in "ABCD"},
        **{f"{side}_types": list(dict.fromkeys(getattr(x, side).format.name for x in siblings)) for side in "ab"},
        "scaled": record.scale_a is not None,
        "opcode": record.encoding and record.encoding.opcode,
    }


def facts(record: Instruction | Support, target: Target, statement: Statement | None) -> dict[str, Any]:
    written = statement.operands if statement else {}
    common = {"target": target.name, "encoding": record.encoding and record.encoding.form}
    common |= {"bytes": statement.data.hex(" ")} if statement else {}
    if isinstance(record, Support):
        effects = [record.summary, *_support_effects(record, written)]
        return {"name": record.name, "opcode": record.encoding.opcode, **common, "effects": effects}
    operations = 2 * record.m * record.n * record.k * record.blocks
    siblings = lookup.mnemonics(target)[record.name]
    return {
        **summary(record, target),
        **common,
        "operations": operations,
        "rate": _rate(record, target, operations),
        "vector_unit_free_cycles": record.free_cycles,
        "intrinsic": record.intrinsic.name or None,
        "aliases": [name for name in (*record.aliases, *lookup.iree_names(record)) if name != record.name],
        "operands": {name: _operand(record, name, target, written) for name in record.operands},
        "modifiers": {
            each.name: {
                "value": record.setting(each.name),
                "values": lookup.legal_values(siblings, each.name),
                "meaning": each.summary,
            }
            for each in record.modifiers
            if each.summary
        },
        "effects": list(_effects(record, written)),
        "evidence": f"{record.evidence}; not checked on hardware" if record.evidence else None,
        "arithmetic": str(model(record, target)),
        "bit_verified": model(record, target).bit_verified,
        "notes": [*record.notes, *([f"It {record.arithmetic}."] if record.arithmetic else [])],
    }


def _rate(record: Instruction, target: Target, operations: int) -> str | None:
    if record.cycles is None:
        return None
    units, unit = (1, "core") if target.is_cpu else (_UNITS_TOGETHER, "WGP" if len(target.waves) > 1 else "CU")
    return f"{operations * units // record.cycles} operations per {unit} per cycle"


def _operand(record: Instruction, name: str, target: Target, written: Mapping[str, str]) -> dict[str, Any]:
    fragment = record.operands[name]
    held = {"descriptor": "shared memory", "tile": "a tile register"}.get(fragment.passing, "registers")
    if target.architecture == "amd":
        from tilery.asm.amd_forms import form  # only here, because it builds AMD's records

        kinds = {slot.name: slot.kinds.replace("gpr", "GPR").split() for slot in form(record, target).slots}
        held = (
            " or ".join(kind if kind == "constant" else kind.upper() for kind in kinds.get(name, ())) or "D's registers"
        )
    there, back = formulas(record, name) if fragment.registers else ({}, {})
    return {
        "type": "2-bit indices" if name == "index" else fragment.format.name,
        "stored_shape": fragment.layout.shape,
        "span": fragment.span,
        "registers": fragment.registers,
        "alignment": target.tuple_alignment if fragment.registers > 1 else 1,
        "held_in": held,
        "written": written.get(name) or (written.get("D") if name == "C" else None),
        "element_to_register": there,
        "register_to_element": back,
    }


def _effects(record: Instruction, written: Mapping[str, str]) -> Iterator[str]:
    """What the operands and modifiers come to, in words."""
    for name, fragment in record.operands.items():
        if name in ("A", "B"):
            nickname = f" (fp{fragment.format.bits})" * (fragment.format.is_float and fragment.format.bits <= 8)
            signedness = f", {fragment.format.kind}" * fragment.format.is_integer
            scale = f"; its scale is {_scale(record, f'scale_{name}', written)}" if record.scale_a else ""
            yield f"{name} is {fragment.format}{nickname}{signedness}{scale}"
        if name == "index":
            first = record.shift(name)
            bits = f"{first + 4 * fragment.width - 1}:{first}"
            yield f"A stores half of each {fragment.span} along K; bits {bits} of {written.get(name, name)} say which"
        if name == "C" and written.get("C", "v")[0] not in "va":
            yield f"every element of C is {written['C']}"
        yield from (effect.words for effect in record.effects(name) if effect.words)


def _scale(record: Instruction, name: str, written: Mapping[str, str]) -> str:
    first, count = record.shift(name) // 8, record.operands[name].width
    return f"{f'bytes {first} to {first + count - 1}' if count > 1 else f'byte {first}'} of {written.get(name, name)}"


def _support_effects(record: Support, written: Mapping[str, str]) -> Iterator[str]:
    for at, (name, text) in enumerate(written.items()):
        if not record.modifiers:
            yield f"{name}: {text}"
            continue
        low, high = (each.values[0] >> at & 1 for each in record.modifiers)
        part = f"byte {low + 2 * high}" if text[0] == "v" and text[1].isdigit() else "bits 30:23"
        yield f"{name[-1]}'s scale is {part} of {text}"


def text(facts: dict[str, Any]) -> str:
    sections = [f"{facts['name']} on {facts['target']}", table([row for row in _heading(facts) if row[1]])]
    sections.append("\n".join(f"- {words}" for words in (*facts["effects"], *facts.get("notes", ()))))
    if "operands" in facts:
        sections += _operand_tables(facts["operands"])
    if facts.get("modifiers"):
        rows = [(name, x["value"], lookup.span_of(x["values"]), x["meaning"]) for name, x in facts["modifiers"].items()]
        sections.append(table([("modifier", "value", "may be", "meaning"), *rows]))
    return "\n\n".join(filter(None, sections))


def _heading(facts: dict[str, Any]) -> Iterator[tuple[str, object]]:
    if "m" in facts:
        blocks = f", {facts['blocks']} blocks" * (facts["blocks"] > 1)
        lanes = f", over {facts['lanes']} lanes" * (facts["lanes"] > 1)
        yield "shape", f"M={facts['m']} N={facts['n']} K={facts['k']}{blocks}{lanes}"
        yield "types", f"{facts['d']} = {facts['a']} x {facts['b']} + {facts['c']}"
        timing = f" in {facts['cycles']} cycles; {facts['rate']}" if facts["cycles"] else "; cycles are not recorded"
        yield "rate", f"{facts['operations']} operations{timing}"
        free = facts["vector_unit_free_cycles"]
        yield "vector unit", free is not None and f"free for {free or 'none'} of those cycles"
    yield "opcode", facts["encoding"] and f"{facts['opcode']} ({facts['opcode']:#x}) in {facts['encoding']}"
    yield "bytes", facts.get("bytes")
    yield "LLVM", "m" in facts and (facts["intrinsic"] or "inline PTX")
    yield "also called", ", ".join(facts.get("aliases", ()))
    yield "evidence", facts.get("evidence")
    yield "arithmetic", facts.get("arithmetic")


def _operand_tables(operands: dict[str, Any]) -> list[str]:
    rows: list[tuple[object, ...]] = [("operand", "type", "stored", "registers", "held in")]
    maps: list[tuple[object, ...]] = []
    for name, each in operands.items():
        registers = f"{each['registers']}{', from an even one' * (each['alignment'] > 1)}"
        shape = "x".join(map(str, each["stored_shape"]))
        rows.append((name, each["type"], shape, registers, each["written"] or each["held_in"]))
        for at, direction in enumerate(("element_to_register", "register_to_element")):
            if each[direction] and (name != "C" or each[direction] != operands["D"][direction]):
                label = "C, D" if name == "D" and each[direction] == operands["C"][direction] else name
                maps.append(("" if at else label, ";  ".join(f"{x} = {y}" for x, y in each[direction].items())))
    legend = "Element to register, and back, before any broadcast. The register is bit // 32."
    legend += " s counts what is stored along K." * any(each["span"] > 1 for each in operands.values())
    return [table(rows), f"{legend}\n{table(maps)}"]

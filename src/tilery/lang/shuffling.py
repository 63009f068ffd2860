"""Moving elements between the registers of one lane, with few shuffles."""

from collections.abc import Sequence

from tilery.ir import Value
from tilery.lang.context import builder

Place = tuple[Value, int]  # a register, and an element of it


def gather(wanted: Sequence[Sequence[Place]]) -> list[Value]:
    """One register for each list of places.

    Registers that draw on the same sources share their intermediate shuffles, as in a
    butterfly network, so transposing n registers takes n log n shuffles and not n^2.
    """
    groups: dict[frozenset[Value], list[int]] = {}
    for index, places in enumerate(wanted):
        groups.setdefault(frozenset(source for source, _ in places), []).append(index)
    results: dict[int, Value] = {}
    for sources, members in groups.items():
        group = [wanted[index] for index in members]
        made = list(map(_shuffle, group)) if len(sources) <= 2 else _butterfly(group)
        results.update(zip(members, made, strict=True))
    return [results[index] for index in range(len(wanted))]


def _sources(places: Sequence[Place]) -> list[Value]:
    return list(dict.fromkeys(source for source, _ in places))


def _shuffle(places: Sequence[Place]) -> Value:
    sources = _sources(places)
    first = sources[0]
    indices = tuple(element if source is first else first.type.width + element for source, element in places)
    return builder().value("shuffle", *sources, detail=indices)


def _butterfly(group: Sequence[Sequence[Place]]) -> list[Value]:
    sources = _sources(group[0])
    low = set(sources[: len(sources) // 2])
    half = len(group) // 2
    balanced = len(group) % 2 == 0 and all(2 * sum(s in low for s, _ in each) == len(group[0]) for each in group)
    lows = [[place for place in places if place[0] in low] for places in group]
    highs = [[place for place in places if place[0] not in low] for places in group]
    if balanced:
        # Two partners swap halves: one then needs only the low sources, and the other only the high.
        theirs = [(iter(lows[i + half]), iter(highs[i])) for i in range(half)]
        lows = [[p if p[0] in low else next(theirs[i][0]) for p in group[i]] for i in range(half)]
        highs = [[next(theirs[i][1]) if p[0] in low else p for p in group[i + half]] for i in range(half)]
    parts = lows + highs
    made = gather(parts)
    results = []
    for index, places in enumerate(group):
        pair = (index % len(lows), index % len(lows) + len(lows))
        moved = {place: (made[part], at) for part in pair for at, place in enumerate(parts[part])}
        results.append(_shuffle([moved[place] for place in places]))
    return results

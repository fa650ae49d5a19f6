"""Reads the machine code that a kernel was compiled to."""

import re

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?) ?;", re.MULTILINE)
_NO_RESULT = ("ST", "LDGSTS", "BAR", "BRA", "RED", "HGMMA", "WARPGROUP", "R2UR", "R2P")


def instructions(listing):
    """Returns the address and the text of each instruction in the output of `cuobjdump -sass`."""
    return [(int(address, 16), text.strip()) for address, text in _INSTRUCTION.findall(listing)]


def _branch_target(text):
    return int(found[1], 16) if (found := re.match(r"BRA\S* .*?0x([0-9a-f]+)$", text)) else None


def _written(text):
    name, _, operands = text.partition(" ")
    found = re.match(r"(?:U?P\w+, )?R(\d+)\b", operands)
    if not found or name.startswith(_NO_RESULT):
        return set()
    parts = name.split(".")
    wide = {"64", "WIDE"} & {*parts} or parts[0] == "CS2R" or (parts[0] == "LDSM" and parts[-1] == "2")
    count = 4 if "128" in parts or (parts[0] == "LDSM" and parts[-1] == "4") else 2 if wide else 1
    return set(range(int(found[1]), int(found[1]) + count))


def hazards(code):
    """Returns the instructions that write a register which a wgmma in flight may still read.

    It follows both ways of every branch. The state is the groups of wgmmas that have not been waited for.
    """
    places, found, seen = {address: index for index, (address, _) in enumerate(code)}, set(), set()
    pending = [(0, (frozenset(),))]
    while pending:
        index, groups = state = pending.pop()
        if state in seen or index >= len(code):
            continue
        seen.add(state)
        text = code[index][1]
        if text.startswith("HGMMA"):
            first = re.match(r"\S+ R\d+, R(\d+)", text)
            read = frozenset(range(int(first[1]), int(first[1]) + 4)) if first else frozenset()
            groups = (*groups[:-1], groups[-1] | read, *[frozenset()] * ("gsb" in text))
            groups = (frozenset().union(*groups[:-8]), *groups[-8:]) if len(groups) > 8 else groups
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb\d, 0x([0-9a-f]+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif _written(text) & frozenset().union(*groups):
            found.add(text)
        pending.append((index + 1, groups))
        if (target := _branch_target(text)) in places:
            pending.append((places[target], groups))
    return sorted(found)


def inner_loop(code):
    """Returns the number of instructions in the shortest loop that uses the tensor cores, or 0."""
    loops = [
        [text for at, text in code if target <= at <= address]
        for address, branch in code
        if (target := _branch_target(branch)) is not None and target < address
    ]
    return min((len(loop) for loop in loops if any("MMA" in text for text in loop)), default=0)


def serialized(code):
    """Returns whether each wgmma is a group of its own. The assembler does that to loops it cannot follow."""
    wgmmas = [text for _, text in code if text.startswith("HGMMA")]
    return bool(wgmmas) and all("gsb" in text for text in wgmmas)

"""A gate's result for CI systems."""

from xml.etree import ElementTree

from pipeline import markdown
from pipeline.gate.accuracy import described
from pipeline.gate.judge import Gate

ELEMENTS = {"fail": "failure", "inconclusive": "error"}


def junit(result: Gate) -> str:
    outcomes = [check.outcome for check in result.checks]
    counts = {
        "tests": len(outcomes),
        "failures": outcomes.count("fail"),
        "errors": outcomes.count("inconclusive"),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(n) for k, n in counts.items()}, name="tuneship gate"
    )
    for check in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="tuneship.gate", name=check.name)
        if element := ELEMENTS.get(check.outcome):
            ElementTree.SubElement(case, element, type=check.outcome, message=check.detail)
        ElementTree.SubElement(case, "system-out").text = check.detail
    if result.remarks:
        ElementTree.SubElement(suite, "system-out").text = "\n".join(result.remarks)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def summary(result: Gate) -> str:
    rows = [
        {"check": one.name, "outcome": one.outcome, "figures": one.detail} for one in result.checks
    ]
    notes = result.remarks
    if result.promoted:
        notes.append(f"Promoted {result.promoted}.")
    parts = [
        f"## tuneship gate: {result.outcome}",
        *(
            markdown.plain(f"{one.profile}: accuracy is {described(one)}.")
            for one in result.accuracy
        ),
        f"On {result.evidence} evidence.",
        markdown.table(rows).rstrip(),
        *map(markdown.plain, notes),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"

"""What the comparison must reach, and how each database did. A figure that falls short is in bold."""

from statistics import median

from benchmarks.tools import FIRST, ONE_FIELD

_SPEEDS = [("cli", 10_000, 25, 40), ("cli", 1000, 7, 12), ("cli", 10, 1, 2), ("http", 10, 12, 25)]


def rows(results):
    backends = list(results["backends"].values())
    for tool, size, must, goal in _SPEEDS:
        for cases in zip(*(found["cases"] for found in backends), strict=True):
            if cases[0]["size"] == size:
                figures = [
                    " and ".join(_speed(case, tool, work, must, results["limit"]) for work in (FIRST, ONE_FIELD))
                    for case in cases
                ]
                yield f"{tool.upper()}, {cases[0]['shape']} {size:,}", f"{must}x", f"{goal}x", *figures

    def row(name, must, goal, form, measure):
        shown = [_judged(form.format(it), it >= must if goal > must else it <= must) for it in map(measure, backends)]
        return name, form.format(must), form.format(goal), *shown

    yield row("Cycles a second", 10, 20, "{:.3g}x", lambda found: _rate(found["cycles"], "tofu"))
    yield row("Recorded 409s, of a bare route", 0.5, 0.75, "{:.0%}", lambda found: _rate(found["refusals"], "bare"))
    yield row("Peak memory, of OpenTofu's", 1 / 3, 1 / 5, "{:.0%}", lambda found: _memory(found, "joomiz", "tofu"))
    yield row("Memory at ten times the size", 12, 10, "{:.3g}x", lambda found: _memory(found, "tenfold", "joomiz"))
    if any(case["shape"] == "flat" for case in backends[0]["cases"]):
        yield row("Time at ten times the size", 12, 10, "{:.3g}x", _growth)


def _speed(case, tool, work, must, limit):
    if not case["tofu"][FIRST] and work != FIRST:
        return "not reached"
    theirs = case["tofu"][work]
    ratio = (median(theirs) if theirs else limit) / median(case[tool][work])
    return _judged(f"{ratio:.3g}x", ratio >= must) if theirs else f"over {ratio:.3g}x"


def _rate(found, peer):
    return found["joomiz"]["per_second"] / found[peer]["per_second"]


def _memory(found, this, that):
    return found["memory"][this] / found["memory"][that]


def _growth(found):
    (case,) = (case for case in found["cases"] if (case["shape"], case["size"]) == ("flat", found["memory"]["size"]))
    return max(median(large) / median(case["cli"][work]) for work, large in found["tenfold"].items())


def _judged(figure, met):
    return figure if met else f"**{figure}**"

"""Results as Markdown."""

from collections.abc import Callable, Iterator

from bimetal.tools.bench.results import Results, best_peer_us, geometric_mean, limit_us, ratio, spaced, speed_over, tops
from bimetal.tools.bench.sections import SECTIONS, Section
from bimetal.tools.bench.settings import PHASES, Record, phase_of
from bimetal.tools.output import grouped, number, table

Figure = Callable[[Record], float | None]


def heading(results: Results) -> str:
    device, versions = results.device, ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{device['name']} ({device['target']}, {device['processors']} processors), {results.date}\n{versions}\n"


def _shape(record: Record) -> str:
    if "model" in record:
        return f"{record['model']}, {record['tokens']} tokens, {record['routing']}"
    return f"{record['n']}x{record['k']}, M={record['m']}"


def _spaced_cells(record: Record) -> list[str]:
    each = record.get("spaced", {"us": None, "peer_us": {}})
    return [number(each["us"], ".1f"), number(best_peer_us(each), ".1f"), number(speed_over(each))]


def _mode_table(records: list[Record], share: Figure) -> str:
    peers = sorted({peer for record in records for peer in record["peer_us"]})
    rows = (
        [
            f"{record['n']}x{record['k']}",
            record["m"],
            number(record["us"], ".1f"),
            *(number(record["peer_us"].get(peer), ".1f") for peer in peers),
            number(speed_over(record)),
            number(share(record), ".0%"),
            *_spaced_cells(record),
        ]
        for record in records
    )
    return table(["N x K", "M", "bimetal", *peers, "speed", "of limit", "spaced", "best peer", "speed"], rows)


def _phase(record: Record) -> str:
    """A MoE layer is bound by its launches at one token, and by memory up to a thousand."""
    if "model" in record:
        return PHASES[(record["tokens"] > 1) + (record["tokens"] >= 1024)]
    return phase_of(record["m"])


def _means_row(label: str, records: list[Record], figure: Figure, form: str) -> list[str]:
    phases = grouped(records, _phase)
    means = [
        number(geometric_mean(map(figure, part)), form) for part in (*(phases.get(p, []) for p in PHASES), records)
    ]
    known = [(value, _shape(record)) for record in records if (value := figure(record))]
    worst = f"{min(known)[0]:{form}} at {min(known)[1]}" if known else "-"
    return [label, *means, worst, f"{len(known)} of {len(records)}"]


def _notes(records: list[Record]) -> Iterator[str]:
    reasons: dict[str, dict[tuple[str, str], str]] = {}
    for record in records:
        for peer, why in record["peer_failures"].items():
            reasons.setdefault(peer, {})[record["mode"], _shape(record)] = why
    for peer, cases in reasons.items():
        (mode, shape), why = next(iter(cases.items()))
        yield f"- {peer} is absent from {len(cases)} rows, the first being {mode}, {shape}: {why}"
    yield from (f"- FAILED: {r['mode']}, {_shape(r)}, {r['tile']}: {r['failure']}" for r in records if r["failure"])


def _grid_blocks(records: list[Record], peak_tops: float | None) -> Iterator[str]:
    def share(record: Record) -> float | None:
        return ratio(limit_us(record, peak_tops), record["us"])

    modes = grouped(records, lambda record: str(record["mode"]))
    for mode, rows in modes.items():
        yield f"### {mode}, in microseconds\n\n{_mode_table(rows, share)}"
    header = ["mode", *PHASES, "all", "worst", "shapes"]
    speeds = [_means_row(mode, rows, speed_over, ".2f") for mode, rows in modes.items()]
    if any("deepgemm" in record["peer_us"] for record in modes.get("fp8_block", [])):
        speeds.append(
            _means_row("fp8_block, DeepGEMM alone", modes["fp8_block"], lambda r: speed_over(r, "deepgemm"), ".2f")
        )
    yield f"### Our speed over the best peer's, with launches chained (geometric means)\n\n{table(header, speeds)}"
    if after := [_means_row(mode, spaced(rows), speed_over, ".2f") for mode, rows in modes.items() if spaced(rows)]:
        yield f"### The same, spaced: each launch after a torch kernel\n\n{table(header, after)}"
    if peak_tops:
        shares = table(header, [_means_row(mode, rows, share, ".0%") for mode, rows in modes.items()])
        yield f"### Share of the limit: {peak_tops:g} TOPS, or one read of the weight\n\n{shares}"
    if squares := [record for record in records if record["m"] == record["n"] == record["k"] == 4096]:
        rates = ([r["mode"], *(number(tops(r, us), ".0f") for us in (r["us"], best_peer_us(r)))] for r in squares)
        yield f"### TOPS at 4096x4096x4096\n\n{table(['mode', 'bimetal', 'best peer'], rates)}"
    yield "\n".join(_notes(records))


def _moe_blocks(records: list[Record], peak_tops: float | None) -> Iterator[str]:
    parts = grouped(records, lambda record: f"{record['mode']}, {record['routing']} routing")
    for label, part in parts.items():
        peers = sorted({peer for record in part for peer in record["peer_us"]})
        rows = []
        for record in part:
            times = record["us"], *map(record["peer_us"].get, peers), limit_us(record, peak_tops)
            rows.append(
                [record["model"], record["tokens"], *(number(us, ".1f") for us in times), number(speed_over(record))]
            )
        columns = ["E x top x H x I", "tokens", "bimetal", *peers, "limit", "speed"]
        yield f"### {label}, in microseconds\n\n{table(columns, rows)}"
    header = ["mode", "1 token", "2 to 1023", "1024 or more", "all", "worst", "shapes"]
    speeds = [_means_row(label, part, speed_over, ".2f") for label, part in parts.items()]
    yield f"### Our speed over the best peer's (geometric means)\n\n{table(header, speeds)}"
    yield "\n".join(_notes(records))


def _duration(us: float | None) -> str:
    return "-" if us is None else f"{us:.2f} us" if us < 1e5 else f"{us / 1e6:.2f} s"


def _comparison_blocks(section: Section, records: list[Record]) -> Iterator[str]:
    def figure(record: Record) -> float | None:
        ours, baseline = record["us"], record.get("baseline_us")
        return ratio(ours, baseline) if section.figure == "time" else ratio(baseline, ours)

    label = f"{section.figure} ratio"
    rows = ([r["case"], _duration(r["us"]), _duration(r.get("baseline_us")), number(figure(r))] for r in records)
    yield table(["case", "bimetal", section.baseline, label], rows)
    if groups := grouped((record for record in records if record.get("group")), lambda record: str(record["group"])):
        means = ([group, number(geometric_mean(map(figure, rows)))] for group, rows in groups.items())
        yield table(["geometric mean", label], means)
    prefixes = {"failure": "FAILED", "baseline_failure": "no baseline"}
    yield "\n".join(f"- {prefixes[key]}: {r['case']}: {r[key]}" for r in records for key in prefixes if r.get(key))


def section_report(results: Results, name: str) -> str:
    section, records = SECTIONS[name], results.sections[name]
    blocks = [f"## {section.title}"]
    if records:
        beside_peers = {"gemm": _grid_blocks, "moe": _moe_blocks}.get(name)
        blocks += beside_peers(records, results.peak_tops) if beside_peers else _comparison_blocks(section, records)
    if name in results.failures:
        blocks.append(f"FAILED: this section stopped early: {results.failures[name]}")
    return "\n\n".join(filter(None, blocks)) + "\n"

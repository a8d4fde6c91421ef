"""The plot by M: a panel for each mode, with a line for each library."""

import importlib.util
from pathlib import Path

from bimetal.tools.bench.results import Results, best_peer_us, geometric_mean, ratio
from bimetal.tools.bench.settings import Record
from bimetal.tools.output import grouped

SUFFIXES = (".png", ".svg", ".pdf")
_OURS = "bimetal"


def check_can_plot(path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise ValueError(f"--plot is {path}; its suffix must be one of {', '.join(SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'bimetal[bench]'")


def curves(records: list[Record]) -> dict[str, dict[int, float]]:
    """By library and M: speed over the best peer's at each shape, as a geometric mean over the weights."""
    lines: dict[str, dict[int, float]] = {}
    for m, rows in sorted(grouped(records, lambda record: int(record["m"])).items()):
        times = [(best_peer_us(row) or row["us"], {_OURS: row["us"], **row["peer_us"]}) for row in rows]
        for name in dict.fromkeys(name for _, by_name in times for name in by_name):
            if mean := geometric_mean(ratio(best, by_name.get(name)) for best, by_name in times):
                lines.setdefault(name, {})[m] = mean
    return lines


def save_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    if not (modes := grouped(results.sections.get("gemm", []), lambda record: str(record["mode"]))):
        raise ValueError("--plot needs results of the gemm section, and there are none")
    figure = Figure(figsize=(max(6, 3.4 * len(modes)), 4), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    peers = sorted({peer for records in modes.values() for record in records for peer in record["peer_us"]})
    legend = {}
    for panel, (mode, records) in zip(panels, modes.items(), strict=True):
        panel.axhline(1, color="0.8", linewidth=1)
        for name, line in curves(records).items():
            color, width = ("black", 2.5) if name == _OURS else (f"C{peers.index(name)}", 1.2)
            (legend[name],) = panel.plot(list(line), list(line.values()), ".-", color=color, linewidth=width)
        tokens = sorted({record["m"] for record in records})
        panel.set_xscale("log", base=2)
        panel.set_xticks(tokens, map(str, tokens), fontsize=8, rotation=45)
        panel.set(title=mode, xlabel="M (tokens)")
    panels[0].set(ylabel="speed over the best peer's", ylim=(0, None))
    figure.suptitle(f"{results.device['name']}: geometric means over the weights")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2 * len(modes) + 1, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)

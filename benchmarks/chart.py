"""Draws step time against peak memory."""

from pathlib import Path

from runners import Step


def draw(title: str, ours: list[Step], peers: dict[str, Step], path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "remat", "font.family": "sans-serif"})
    from matplotlib import pyplot

    blue, grey = "#0b62c4", "#555555"
    figure, axes = pyplot.subplots(figsize=(8, 4.4), layout="constrained")
    curve = sorted((step.peak_mib / 1024, step.ms) for step in ours)
    axes.plot(*zip(*curve, strict=True), "o-", color=blue, label="remat, at each budget")
    points = [(step.peak_mib / 1024, step.ms) for step in peers.values()]
    axes.plot(*zip(*points, strict=True), "s", color=grey, label="PyTorch")
    widest = max(gib for gib, _ in points + curve)
    tallest = max(ms for _, ms in points + curve)
    for name, (gib, ms) in zip(peers, points, strict=True):
        side = "right" if gib > 0.8 * widest else "left"
        crowded = any(abs(x - gib) < 0.3 * widest and 0 < y - ms < 0.06 * tallest for x, y in points)
        offset = (-7 if side == "right" else 7, -10 if crowded else 4)
        axes.annotate(name.replace("`", ""), (gib, ms), offset, textcoords="offset points", ha=side, color=grey)
    axes.set(title=title, xlabel="peak memory (GiB)", ylabel="time of a training step (ms)")
    axes.set(xlim=(0, 1.05 * widest), ylim=(0, 1.12 * tallest))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})

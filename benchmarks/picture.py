"""The plot on the performance page."""


def draw(rows, ratios, points, threads, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilery", "font.size": 9})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for kind, each in ratios.items():
        left.plot(rows, each, marker=".", label=kind)
    left.legend(ncols=2, frameon=False)
    left.set(title="Prepared 4096 x 4096 weights", xlabel="rows of A", xscale="log")
    left.set_ylabel(f"speed beside the fastest peer, on {threads} threads")
    left.set_xticks([each for each in rows if each.bit_count() == 1])
    right.scatter([each.seconds * 1e6 for each in points], [each.arrays for each in points], s=6, linewidths=0)
    right.set(title="Random shapes, plain arrays", xlabel="the faster of NumPy and PyTorch, in µs", xscale="log")
    for axes in (left, right):
        axes.set_yscale("log")
        axes.set_yticks([0.5, 1, 2, 4, 8], ["0.5x", "1x", "2x", "4x", "8x"])
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.minorticks_off()
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))

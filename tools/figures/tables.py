"""Each block of docs/benchmarks.md, from the reports of one run."""

import functools

from markdown_text import TIMES, Missing, bold, join, need, number, paragraph, ratio, table


class Reports:
    """A run's reports. Asking for one in which torchkeel failed or did not run raises Missing."""

    def __init__(self, run):
        self.run = run

    def part(self, name):
        return need(self.run["parts"].get(name, {}).get("report"))

    def suite(self, name, part="attention"):
        suite = need(self.part(part)["suites"].get(name))
        for row in suite["rows"]:
            require_right([row["ours"]], "forward_ms")
        return suite

    def probe(self, name, part="attention"):
        probe = need(self.part(part)["probes"].get(name))
        if probe.keys() & {"problem", "refused"}:
            raise Missing
        return probe

    def sparse_group(self, name, part="sparse"):
        group = need(self.part(part)["groups"].get(name))
        for row in group["rows"]:
            entries = row["contenders"]
            ours = entries.keys() & {"fast", "accurate", "layer"}
            require_right([entries[name] for name in ours], "microseconds")
        return group

    def jpeg_row(self, case):
        row = need(next((row for row in self.part("jpeg")["rows"] if row["case"] == case), None))
        entries = row["contenders"]
        require_right([entries[name] for name in entries.keys() & {"gpu", "cpu"}], "milliseconds")
        return row

    def rnn_cases(self, group):
        report = self.part("rnn")
        ours = {each["ours"] for each in report["comparisons"] if each["group"] == group}
        cases = [case for case in report["cases"] if case["group"] == group]
        for case in need(cases or None):
            require_right([case["contenders"][name] for name in ours], "milliseconds")
        return cases

    def rnn_comparisons(self, row):
        return need(
            [each for each in self.part("rnn")["comparisons"] if each["row"] == row] or None
        )


def require_right(entries, time):
    if any(entry["problem"] or entry.get(time) is None for entry in entries):
        raise Missing


def provenance(run, kept):
    text = (
        f"These figures come from one run of `torchkeel bench` on {run['date']}, whose report is "
        f"[benchmarks.json](benchmarks.json). It ran torchkeel {run['torchkeel']}, torch "
        f"{run['torch']} with CUDA {run['cuda']}, and torchvision {run['torchvision']}. The GPU "
        f"is one {run['hardware']}, and the host has {run['cores']} cores ({run['cpu']}, "
        f"{run['cpu_instructions']})."
    )
    if kept:
        text += f" The run lacks these, which come from an earlier one: {'; '.join(kept)}."
    return paragraph(text)


def _both_times(entry, digits=2):
    if entry is None or entry.get("forward_ms") is None:
        return "none"
    times = f"{entry['forward_ms']:.{digits}f} / {entry['backward_ms']:.{digits}f}"
    return f"{times}, wrong" if entry["problem"] else times


def _phase(speedup, phase="total"):
    return ratio(speedup and speedup[phase])


def _both_ratios(speedup):
    return f"{_phase(speedup, 'forward')} / {_phase(speedup, 'backward')}"


def _scope(suite):
    compared, rows = suite["rows_compared"], len(suite["rows"])
    return "" if compared == rows else f" of {compared} rows"


def attention_shapes(reports):
    suite, rows = reports.suite("cudnn-shapes"), {}
    for row in suite["rows"]:
        shape = row["workload"].partition(" ")[2].replace("x", TIMES)
        rows.setdefault(shape, [shape]).extend(
            [_both_times(row["ours"]), _both_ratios(row["speedup"])]
        )
    means = bold(_both_ratios(suite["geometric_mean"]))
    return join(
        table(
            [f"dimension {TIMES} length", "no mask", "ratios", "causal", "ratios"], rows.values()
        ),
        f"The geometric means{_scope(suite)} are {means}.",
    )


def attention_suite(name, reports, part="attention", with_mean=True):
    suite = reports.suite(name, part)
    rows = [
        [
            row["workload"],
            _both_times(row["ours"]),
            _both_times(row["peer"]),
            _phase(row["speedup"]),
        ]
        for row in suite["rows"]
    ]
    if with_mean:
        mean = _phase(suite["geometric_mean"])
        rows.append([bold(f"geometric mean{_scope(suite)}"), "", "", bold(mean)])
    return table(["workload", "torchkeel", suite["peer"], "ratio"], rows)


def attention_captures(reports):
    notes = []
    for row in reports.suite("captures")["rows"]:
        if row["speedup"] and (trials := row.get("peer_trials")):
            options = ", ".join(f"`{k}={v}`" for k, v in row["peer_kernel_options"].items())
            working = sum(not trial["problem"] for trial in trials)
            defaults_fail = any(x["problem"] and not x["kernel_options"] for x in trials)
            notes.append(
                f"For {row['workload']}, flex has {options or 'its defaults'}: the fastest of the "
                f"{working} settings that work, of {len(trials)} tried."
                + (" Its defaults fail." if defaults_fail else "")
            )
    return join(attention_suite("captures", reports, with_mean=False), *map(paragraph, notes))


def attention_costs(reports):
    cold, disk, compiles, memory, decoding, mask, host = map(
        reports.probe,
        ("cold-start", "disk-start", "compiles", "memory", "decoding", "block-mask", "host-time"),
    )
    extra = [number(size / 2**20, 0) for size in memory["extra_bytes"]]

    def mask_cost(side):
        if side not in mask["milliseconds"]:
            return "none"
        return f"{mask['milliseconds'][side]:.2f} ms and {mask['peak_bytes'][side] / 1e6:.1f} MB"

    def decoded(name):
        cache = decoding["caches"][name]
        return (
            f"{cache['microseconds']:.0f} µs, {cache['share_of_rated']:.0%} of the rated bandwidth"
        )

    facts = {
        "First forward and backward of a new modification": f"{cold['seconds']:.2f} s with empty "
        f"caches, {disk['seconds']:.2f} s from the disk cache",
        "Compiles for new lengths, and for new values in a captured tensor": (
            "{new_lengths} and {new_captured_values}".format(**compiles)
        ),
        "Memory beyond inputs, output and gradients": (
            f"{extra[0]} MiB, and {extra[1]} MiB at twice the length"
        ),
        "Decoding at batch {batch}, with {heads} query heads, {key_heads} key heads and {keys} "
        "keys".format(**decoding): decoded("contiguous"),
        "The same from shuffled pages": decoded("paged"),
        f"A causal document block mask for {mask['length']:,} tokens": (
            f"{mask_cost('ours')}; compiled `create_block_mask` takes {mask_cost('peer')}"
        ),
        "The host's time for a small call": f"{host['microseconds']['ours']:.0f} µs; compiled flex "
        f"takes {number(host['microseconds'].get('peer'), 0)} µs",
    }
    return table(["", ""], facts.items())


_SPARSE_COLUMNS = {
    "fast": "torchkeel, fast",
    "fp8_fast": "dense FP8, fast",
    "cusparselt": "cuSPARSELt",
    "torchao": "torchao",
    "accurate": "torchkeel, accurate",
    "fp8_accurate": "dense FP8, accurate",
    "layer": "`SparseLinear`",
    "linear": "`nn.Linear`",
}


def sparse_products(reports):
    one, batches = reports.sparse_group("one_token"), reports.sparse_group("batches")
    names = [name for name in _SPARSE_COLUMNS if name in batches["rows"][0]["contenders"]]
    by_weight = {}
    for row in one["rows"] + batches["rows"]:
        by_weight.setdefault(f"{row['out_features']} {TIMES} {row['in_features']}", []).append(row)

    def time(entry):
        return number(entry.get("microseconds"), 1) + (
            ", wrong" if entry["problem"] and entry.get("microseconds") else ""
        )

    times = [
        [
            weight if row is rows[0] else "",
            row["tokens"],
            *(time(row["contenders"][name]) for name in names),
        ]
        for weight, rows in by_weight.items()
        for row in rows
    ]
    columns = batches["geometric_mean"], batches["minimum"], one["geometric_mean"]
    headings = ["geometric mean, several tokens", "least of those", "geometric mean, one token"]
    means = [
        [_SPARSE_COLUMNS[peer], *(ratio(column[peer]) for column in columns)] for peer in columns[0]
    ]
    return join(
        table(["weight", "tokens", *map(_SPARSE_COLUMNS.get, names)], times),
        table(["ratio against", *headings], means),
    )


def sparse_bandwidth(reports):
    probe = reports.probe("bandwidth", "sparse")
    rates = probe["operations"]
    return paragraph(
        f"On {probe['size']} {TIMES} {probe['size']}, `compress(check=False)` reaches "
        f"{rates['compress']['share_of_copy']:.0%} of a device copy's "
        f"{rates['copy']['bytes_per_second'] / 1e12:.2f} TB/s, and `quantize_rows` "
        f"{rates['quantize_rows']['share_of_copy']:.0%}."
    )


def sparse_on_cpu(reports):
    (row,) = reports.sparse_group("one_token", "sparse-cpu")["rows"]
    times = [need(row["contenders"][name]["microseconds"]) / 1e3 for name in ("layer", "linear")]
    cells = [*(number(time, 2) for time in times), ratio(row["speedup"]["linear"])]
    return table(["`SparseLinear`", "float32 `nn.Linear`", "ratio"], [cells])


def jpeg(reports):
    labels = {
        "photos": "{batch} photographs, {size} kB",
        "444": "the same as 4:4:4, {size} kB",
        "large": "{batch} large files, {size} kB",
        "single": "one photograph",
        "two-cores": "{batch} photographs on two cores",
    }
    columns = {
        "gpu": "torchkeel, GPU",
        "torchvision_gpu": "torchvision, GPU",
        "nvjpeg": '`backend="nvjpeg"`',
        "cpu": "torchkeel, CPU",
        "torchvision_threads": "torchvision, a thread a core",
        "torchvision_list": "torchvision, list call",
    }

    def cells(case):
        row = reports.jpeg_row(case)
        yield labels[case].format(batch=row["batch"], size=number(row["mean_bytes"] / 1e3, 0))
        for name in columns:
            entry = row["contenders"].get(name)
            rate = number(entry["images_per_second"], 0) if entry else ""
            yield f"{rate} ({ratio(row['speedup'][name])})" if name in row["speedup"] else rate

    photos = reports.jpeg_row("photos")
    exact = need(photos["contenders"].get("torchvision_gpu"))["equal_images"]
    return join(
        table(["a call decodes", *columns.values()], map(cells, labels)),
        paragraph(
            "Every image of torchkeel's own back ends has libjpeg-turbo's pixels. Of "
            f"torchvision's {photos['images']} photographs on the GPU, {number(exact, 0)} have."
        ),
    )


def _rnn_name(case):
    return case["name"].replace("x", f" {TIMES} ")


def rnn_layers(reports):
    columns = {
        "tf32": "`tf32`",
        "cuDNN tf32": "cuDNN, TF32",
        "loop tf32": "loop",
        "tf32x3": "`tf32x3`",
        "ieee": "`ieee`",
        "cuDNN ieee": "cuDNN, no TF32",
    }
    rivalries = {
        "cudnn": ("`tf32`", "cuDNN with TF32"),
        "loop": ("`tf32`", "the loop"),
        "tf32x3": ("`tf32x3`", "cuDNN without TF32"),
        "ieee": ("`ieee`", "cuDNN without TF32"),
        "default": ("default settings", "a default `nn.LSTM` or `nn.GRU`"),
    }

    def cells(case):
        entries = case["contenders"]
        kept = (entries[name]["kept_bytes"] for name in ("tf32", "cuDNN tf32"))
        return [
            _rnn_name(case),
            *(number(entries[name]["milliseconds"], 2) for name in columns),
            *(number(size and size / 2**20, 1) for size in kept),
        ]

    headings = [f"cell, batch {TIMES} steps, hidden", *columns.values(), "MiB kept", "by cuDNN"]
    means = [
        [*labels, ratio(each["geometric_mean"]), ratio(each["minimum"])]
        for row, labels in rivalries.items()
        for each in reports.rnn_comparisons(row)
    ]
    return join(
        table(headings, map(cells, reports.rnn_cases("layers"))),
        table(["torchkeel", "against", "geometric mean", "least"], means),
    )


def rnn_others(reports):
    peers = {
        "cell": "`nn.LSTMCell`",
        "gae": "a loop over steps",
        "loop": "the faster loop",
        "torch.nn": "torch.nn's layer, without resets",
    }
    rows = []
    for group in "step", "gae", "cpu":
        for case in reports.rnn_cases(group):
            times = {name: entry["milliseconds"] for name, entry in case["contenders"].items()}
            for each in reports.rnn_comparisons(group):
                mode = f", {each['ours']}" if group == "step" else ""
                best = min(filter(None, map(times.get, each["peers"])), default=None)
                rows.append(
                    [
                        _rnn_name(case) + mode,
                        peers[each["peers"][0].split()[0]],
                        number(times[each["ours"]], 3),
                        number(best, 3),
                        ratio(each["ratios"][case["name"]]),
                    ]
                )
    return table(["workload", "against", "torchkeel", "peer", "ratio"], rows)


def topology(reports):
    def end(index):
        return "host" if index is None else f"GPU {index}"

    rows = [
        [
            f"{end(each['source'])} to {end(each['destination'])}",
            number(each["bytes_per_second"] / 1e9, 1),
            number(each["latency_seconds"] * 1e6, 1),
        ]
        for each in need(reports.part("topology").get("transfers") or None)
    ]
    return table(["copy", "GB/s", "latency in µs"], rows)


def demo(reports):
    report = reports.part("demo")
    rates = (
        number(round(report[side]["tokens_per_second"], -3), 0) for side in ("torchkeel", "pytorch")
    )
    return table(
        ["tokens a second", "with SDPA", "largest difference in the loss"],
        [[*rates, f"{need(report['largest_loss_difference']):.1e}"]],
    )


BLOCKS = {
    "attention-shapes": attention_shapes,
    "attention-flex": functools.partial(attention_suite, "flex"),
    "attention-score-form": functools.partial(attention_suite, "score-form"),
    "attention-captures": attention_captures,
    "attention-flash": functools.partial(attention_suite, "flash"),
    "attention-costs": attention_costs,
    "attention-cpu": functools.partial(
        attention_suite, "sdpa", part="attention-cpu", with_mean=False
    ),
    "sparse": sparse_products,
    "sparse-bandwidth": sparse_bandwidth,
    "sparse-cpu": sparse_on_cpu,
    "jpeg": jpeg,
    "rnn-layers": rnn_layers,
    "rnn-others": rnn_others,
    "topology": topology,
    "demo": demo,
}

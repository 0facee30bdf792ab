"""Each block of docs/benchmarks/results.md, from the published runs."""

import re
from functools import partial

import peers
from markdown_text import TIMES, bold, join, listed, need, number, paragraph, ratio, table


def provenance(reports, kept):
    first, *later = reports.runs
    opening = "Unless a later run is named below, these" if later else "These"
    texts = [
        f"{opening} figures come from one run of `torchkeel bench` on {first['date']}, whose "
        f"report is [results.json](results.json). It used {_machine([first])}"
    ]
    if kept:
        texts[0] += f" The run lacks these, which come from an earlier one: {'; '.join(kept)}."
    by_day = {}  # Runs of one day on one machine share a paragraph.
    for index, run in enumerate(later, 1):
        by_day.setdefault((run["date"], _machine([run | {"peer_versions": {}}])), []).append(index)
    for (date, _), indices in by_day.items():
        if names := _names(reports.sources, indices):
            machine = _machine([reports.runs[index] for index in indices])
            texts.append(f"Runs on {date} gave {names}. They used {machine}")
        if names := _names(reports.failures, indices):
            texts.append(
                f"In a run on {date}, torchkeel failed or refused a case of {names}, so "
                "this page has none of that run's figures for them."
            )
    return join(*map(paragraph, texts))


def _names(runs_by_result, indices):
    """The results of some runs, part by part. A result with no name is its whole part."""
    found = {}
    for (part, name), each in runs_by_result.items():
        if each in indices:
            found.setdefault(part, []).extend([f"`{name}`"] if name else [])
    return "; ".join(f"{listed(x)} of {part}" if x else part for part, x in found.items())


def _machine(runs):
    run = runs[0]
    versions = {"torchvision": run["torchvision"]}
    for each in runs:
        versions |= each.get("peer_versions", {})
    software = [f"torchkeel {run['torchkeel']}", f"torch {run['torch']} with CUDA {run['cuda']}"]
    software += [f"{name} {version}" for name, version in versions.items() if version]
    return (
        f"{listed(software)}. The GPU is one {run['hardware']}, and the host has "
        f"{run['cores']} cores ({run['cpu']}, {run['cpu_instructions']})."
    )


def _both_times(entry, digits=2):
    if entry is None or entry.get("forward_ms") is None:
        return "refused" if entry and entry.get("refused") else "none"
    times = f"{entry['forward_ms']:.{digits}f} / {entry['backward_ms']:.{digits}f}"
    return f"{times}, wrong" if entry["problem"] else times


def _phase(speedup, phase="total"):
    return ratio(speedup and speedup[phase])


def _both_ratios(speedup):
    return f"{_phase(speedup, 'forward')} / {_phase(speedup, 'backward')}"


def _scope(suite):
    compared, rows = suite["rows_compared"], len(suite["rows"])
    return "" if compared == rows else f" of {compared} rows"


def _fields(suite):
    return [peers.of_attention_row(suite, row) for row in suite["rows"]]


def _rivals(suite):
    return peers.the_fastest_of(need(peers.that_ran(_fields(suite), "forward_ms") or None))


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
        paragraph(f"Against {_rivals(suite)}, the geometric means{_scope(suite)} are {means}."),
    )


def attention_suite(name, reports, part="attention", with_mean=True, by_pass=False):
    """With `by_pass`, each pass has its own ratio, and torchkeel's rate."""
    suite = reports.suite(name, part)
    names = list(dict.fromkeys(name for field in _fields(suite) for name in field))
    ratios = _both_ratios if by_pass else _phase

    def rates(ours):
        return " / ".join(number(ours.get(f"{x}_tflops"), 0) for x in ("forward", "backward"))

    rows = [
        [
            row["workload"].replace(" x ", f" {TIMES} "),
            _both_times(row["ours"]),
            *[rates(row["ours"])] * by_pass,
            *(_both_times(field[name]) if name in field else "" for name in names),
            ratios(row["speedup"]) if field else "",
        ]
        for row, field in zip(suite["rows"], _fields(suite), strict=True)
    ]
    headings = [
        "workload",
        "torchkeel",
        *["TFLOP/s"] * by_pass,
        *map(peers.name_of, names),
        "ratio",
    ]
    if with_mean:
        mean, gap = ratios(suite["geometric_mean"]), [""] * (len(headings) - 2)
        rows.append([bold(f"geometric mean{_scope(suite)}"), *gap, bold(mean)])
    return table(headings, rows)


def attention_paged(reports):
    baselines = {"unpaged": "the same keys unpaged", "two calls": "a prefill and a `decode`"}
    rows = [
        [
            row["workload"],
            baselines[name],
            *(number(row[side]["milliseconds"], 3) for side in ("ours", "peer")),
            ratio(speedup),
        ]
        for row in reports.suite("paged")["rows"]
        for name, speedup in row["speedup"].items()
    ]
    return table(["one call of `varlen_attn`", "against", "ms", "ms of that", "ratio"], rows)


def attention_scaling(reports):
    def cells(row):
        pair = row["ours"], row["peer"]
        yield row["workload"]
        yield " and ".join(number(entry["tokens"], 0) for entry in pair)
        yield " and ".join(number(entry["milliseconds"], 2) for entry in pair)
        yield ratio(row["speedup"]["time"])
        yield " and ".join(number(entry["peak_bytes"] / 2**20, 0) for entry in pair)
        yield ratio(row["speedup"]["memory"])

    rows = map(cells, reports.suite("scaling")["rows"])
    return table(["workload", "tokens", "ms", "growth", "peak MiB", "growth"], rows)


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
    labels = _SPARSE_COLUMNS | {"torchao_accurate": "torchao, beside our accurate mode"}
    columns = batches["geometric_mean"], batches["minimum"], one["geometric_mean"]
    headings = ["geometric mean, several tokens", "least of those", "geometric mean, one token"]
    means = [[labels[peer], *(ratio(column[peer]) for column in columns)] for peer in columns[0]]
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
    times = [
        need(row["contenders"][name].get("microseconds")) / 1e3 for name in ("layer", "linear")
    ]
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
        "nvimagecodec": "nvImageCodec",
        "nvjpeg": '`backend="nvjpeg"`',
        "cpu": "torchkeel, CPU",
        "torchvision_threads": "torchvision, a thread a core",
        "torchvision_list": "torchvision, list call",
    }

    entered = {name for case in labels for name in reports.jpeg_row(case)["contenders"]}
    columns = {name: heading for name, heading in columns.items() if name in entered}

    def cells(case):
        row = reports.jpeg_row(case)
        yield labels[case].format(batch=row["batch"], size=number(row["mean_bytes"] / 1e3, 0))
        for name in columns:
            entry = row["contenders"].get(name)
            rate = number(entry.get("images_per_second"), 0) if entry else ""
            yield f"{rate} ({ratio(row['speedup'][name])})" if name in row["speedup"] else rate

    photos = reports.jpeg_row("photos")
    exact = need(photos["contenders"].get("torchvision_gpu")).get("equal_images")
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
        "TorchRL tf32": "TorchRL",
        "tf32x3": "`tf32x3`",
        "ieee": "`ieee`",
        "cuDNN ieee": "cuDNN, no TF32",
    }
    rivalries = {
        "cudnn": ("`tf32`", "cuDNN with TF32"),
        "loop": ("`tf32`", "the loop"),
        "torchrl": ("`tf32`", "TorchRL's Triton kernels"),
        "tf32x3": ("`tf32x3`", "cuDNN without TF32"),
        "ieee": ("`ieee`", "cuDNN without TF32"),
        "default": ("default settings", "a default `nn.LSTM` or `nn.GRU`"),
    }
    cases, comparisons = reports.rnn_group("layers")
    columns = {name: heading for name, heading in columns.items() if name in cases[0]["contenders"]}

    def cells(case):
        entries = case["contenders"]
        kept = (entries[name].get("kept_bytes") for name in ("tf32", "cuDNN tf32"))
        return [
            _rnn_name(case),
            *(number(entries[name]["milliseconds"], 2) for name in columns),
            *(number(size and size / 2**20, 1) for size in kept),
        ]

    headings = [f"cell, batch {TIMES} steps, hidden", *columns.values(), "MiB kept", "by cuDNN"]
    means = [
        [*labels, ratio(each["geometric_mean"]), ratio(each["minimum"])]
        for row, labels in rivalries.items()
        for each in comparisons
        if each["row"] == row
    ]
    return join(
        table(headings, map(cells, cases)),
        table(["torchkeel", "against", "geometric mean", "least"], means),
    )


def rnn_others(reports):
    rivals = {
        "cell": "`nn.LSTMCell`",
        "gae": "a loop over steps",
        "loop": "the faster loop",
        "torch.nn": "torch.nn's layer, without resets",
    }
    rows = []
    for group in "step", "gae", "cpu":
        cases, comparisons = reports.rnn_group(group)
        for case in cases:
            times = {name: entry["milliseconds"] for name, entry in case["contenders"].items()}
            for each in comparisons:
                mode = f", {each['ours']}" if group == "step" else ""
                best = min(filter(None, map(times.get, each["peers"])), default=None)
                rows.append(
                    [
                        _rnn_name(case) + mode,
                        rivals[each["peers"][0].split()[0]],
                        number(times[each["ours"]], 3),
                        number(best, 3),
                        ratio(each["ratios"][case["name"]]),
                    ]
                )
    return table(["workload", "against", "torchkeel", "peer", "ratio"], rows)


def contests(find_rows, heading, figure=None):
    """A block with a line for each of the rows, which are a name, our entry and the others'."""

    def cells(name, ours, others):
        ran = {peer: x for peer, x in others.items() if x["milliseconds"]}
        best = min(ran, key=lambda x: (bool(ran[x]["problem"]), ran[x]["milliseconds"]), default="")
        yield name
        yield f"{need(ours['milliseconds']):.4g}"
        yield from [figure[1].format(**ours)] if figure else []
        yield peers.name_of(best)
        yield best and f"{ran[best]['milliseconds']:.4g}"
        yield best and ratio(ran[best]["milliseconds"] / ours["milliseconds"])

    headings = [heading, "ms", *([figure[0]] if figure else []), "against", "its ms", "ratio"]
    return lambda reports: table(headings, [cells(*row) for row in find_rows(reports)])


def _contest(name, entries, ours):
    others = {peer: entry for peer, entry in entries.items() if peer not in (ours, "copy")}
    return re.sub(r"(?<=\d) ?x ?(?=\d)", f" {TIMES} ", name), entries[ours], others


def _attention_rows(name, reports):
    for row in reports.suite(name)["rows"]:
        entries = {"ours": row["ours"], **row["peers"]}
        yield _contest(row["workload"], entries, "float8" if "float8" in entries else "ours")


def _published_layers(reports):
    for row in reports.sparse_group("published")["rows"]:
        yield _contest(row["case"], row["contenders"], "default layer")


def _jpeg_rows(starts, reports):
    for row in reports.rows("jpeg", starts[0], lambda row: row["case"].startswith(starts)):
        yield _contest(row["case"], row["contenders"], "ours")


def _rnn_rows(group, reports):
    cases, (comparison,) = reports.rnn_group(group)
    return [_contest(case["name"], case["contenders"], comparison["ours"]) for case in cases]


def _model_rows(reports):
    for suite in "train", "sparse-block", "experts", "generate":
        for row in reports.rows("models", suite, lambda row, suite=suite: row["suite"] == suite):
            name, entries = f"{suite}: {row['case']}", row["contenders"]
            if rivals := {peer: x for peer, x in entries.items() if peer.startswith("sdpa")}:
                yield name, entries["ours"], rivals
            if "sparse" in entries:
                yield f"{name}, sparse", entries["sparse"], {"dense layers": entries["ours"]}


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
    "attention-widths": partial(attention_suite, "widths", by_pass=True),
    "attention-head-dims": partial(attention_suite, "head-dims", by_pass=True),
    "attention-deterministic": partial(attention_suite, "deterministic", by_pass=True),
    "attention-real": partial(attention_suite, "real"),
    "attention-flash-attn": partial(attention_suite, "flash-attn"),
    "attention-8bit": contests(
        partial(_attention_rows, "eight-bit"), "workload", ("TFLOP/s", "{tflops:.0f}")
    ),
    "attention-small-caches": contests(
        partial(_attention_rows, "small-caches"),
        "cache",
        ("of a copy's bandwidth, and TFLOP/s", "{share_of_copy:.0%}, {tflops:.0f}"),
    ),
    "attention-small-calls": contests(partial(_attention_rows, "small-calls"), "function"),
    "attention-packed": partial(attention_suite, "packed", by_pass=True),
    "attention-paged": attention_paged,
    "attention-scaling": attention_scaling,
    "attention-flex": partial(attention_suite, "flex"),
    "attention-score-form": partial(attention_suite, "score-form"),
    "attention-captures": attention_captures,
    "attention-flash": partial(attention_suite, "flash"),
    "attention-costs": attention_costs,
    "attention-cpu": partial(attention_suite, "sdpa", part="attention-cpu", with_mean=False),
    "sparse": sparse_products,
    "sparse-published": contests(_published_layers, "weight, tokens"),
    "sparse-bandwidth": sparse_bandwidth,
    "sparse-cpu": sparse_on_cpu,
    "jpeg": jpeg,
    "jpeg-loader": contests(
        partial(_jpeg_rows, ("loader", "a tenth", "four cores")),
        "pass",
        ("images a second, and peak bytes", "{images_per_second:,.0f}; {peak_bytes:,}"),
    ),
    "jpeg-training": contests(partial(_jpeg_rows, ("ResNet", "ViT")), "a step of"),
    "jpeg-busy": contests(partial(_jpeg_rows, ("busy",)), "a call"),
    "jpeg-flat": contests(
        partial(_jpeg_rows, ("blank", "letterboxed", "screenshot", "checker")), "picture"
    ),
    "rnn-layers": rnn_layers,
    "rnn-real": contests(partial(_rnn_rows, "real"), f"cell, batch {TIMES} steps, hidden"),
    "rnn-packed": contests(partial(_rnn_rows, "packed"), f"cell, batch {TIMES} steps, hidden"),
    "rnn-others": rnn_others,
    "models": contests(_model_rows, "case"),
    "topology": topology,
    "demo": demo,
}

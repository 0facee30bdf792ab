"""A GPU's report of `torchkeel bench`, built by the benchmarks' own code from made-up times."""

import argparse
import dataclasses
import itertools
import json
from unittest import mock

import torch

from torchkeel.bench.attention import decoding, driver, duels, probes, race, suites
from torchkeel.bench.jpeg import driver as jpeg_driver
from torchkeel.bench.jpeg import race as jpeg_race
from torchkeel.bench.jpeg import settings as jpeg_settings
from torchkeel.bench.rnn import driver as rnn_driver
from torchkeel.bench.rnn import workloads as rnn_workloads
from torchkeel.bench.sparse import contenders as sparse_contenders
from torchkeel.bench.sparse import driver as sparse_driver
from torchkeel.bench.sparse import probes as sparse_probes
from torchkeel.bench.sparse import workloads as sparse_workloads
from torchkeel.cli import common
from torchkeel.cli.bench import attention as attention_command
from torchkeel.cli.bench import everything
from torchkeel.topology import Transfer

RATIO = 3  # Of every peer.


def made_up_run():
    with mock.patch("torch.cuda.get_device_name", return_value="Made-up GPU"):
        transfer = Transfer(None, 0, False, 5e10, 9e-6)
        reports = {
            "attention": {"suites": attention_suites("cuda"), "probes": attention_probes()},
            "sparse": sparse("cuda"),
            "rnn": rnn(),
            "jpeg": jpeg(),
            "topology": {"transfers": [transfer._asdict()], "devices": [{"uuid": "private"}]},
            "attention-cpu": {"suites": attention_suites("cpu")},
            "sparse-cpu": sparse("cpu"),
            "demo": {
                "torchkeel": {"tokens_per_second": 3e6},
                "pytorch": {"tokens_per_second": 1e6},
                "largest_loss_difference": 1e-4,
            },
        }
        assert reports.keys() == everything.PARTS.keys()
        parts = {name: {"report": report} for name, report in reports.items()}
        return json.loads(common.to_json({**everything._machine("cuda"), "parts": parts}))


def attention_suites(device):
    defaults = argparse.Namespace(suite=None, workload=None, lengths=None, head_dims=None)
    settings = suites.REFERENCE_SETTINGS[device]
    cases, _ = attention_command._selection(defaults, settings)
    entries = {"ours": race.Entry(1, 2), "peer": race.Entry(RATIO, 2 * RATIO)}

    def row(case):
        return driver.row_of_best_peer(dict.fromkeys(case.trials(settings), entries))

    return {
        name: driver.summarize(name, list(map(row, group)))
        for name, group in itertools.groupby(cases, lambda case: case.suite_name)
    }


def attention_probes():
    small = suites.Settings("cpu", torch.float32, 1, 1, 64, 16, repeats=1, peers=False)
    with mock.patch.object(decoding, "_rated_bandwidth", return_value=1e12):
        return {
            **dict.fromkeys(["cold-start", "disk-start"], probes.cold_start(small)),
            "compiles": probes.compiles(small),
            "memory": probes.memory(small),
            "decoding": decoding.bandwidth(small),
            "block-mask": duels.block_mask(small),
            "host-time": duels.host_time(small),
        }


def sparse(device):
    settings = sparse_workloads.REFERENCE_SETTINGS[device]
    entries = {
        name: sparse_driver.Entry(10 if name in sparse_contenders.OURS else 10 * RATIO)
        for name in sparse_driver.race.names(settings)
    }
    cases = itertools.starmap(
        sparse_workloads.Case, itertools.product(settings.shapes, settings.tokens)
    )
    rows = [sparse_driver.make_row(case, entries, settings) for case in cases]
    small = dataclasses.replace(settings, device="cpu", bandwidth_size=64, repeats=1)
    with mock.patch.object(sparse_workloads, "MAX_COPIES", 1):
        bandwidth = sparse_probes.bandwidth(small)
    return sparse_driver.make_report(settings, rows, {"bandwidth": bandwidth})


def rnn():
    settings = rnn_workloads.Settings("cuda", rnn_workloads.ROWS)
    ours = {comparison.ours for comparison in settings.comparisons()}
    entries = {
        case: {
            name: rnn_driver.Entry(1 if name in ours else RATIO, 2**20)
            for name in settings.contenders(case)
        }
        for group in rnn_workloads.SHAPES
        for case in settings.cases(group)
    }
    return rnn_driver.make_report(settings, entries)


def jpeg():
    settings, rows = jpeg_settings.Settings("cuda"), []
    for case in settings.cases:
        entries = {
            name: jpeg_race.Entry(RATIO if name in jpeg_driver.RIVALS else 1, 1000, 0)
            for names, _ in jpeg_driver._heats(case, settings, with_nvjpeg=True)
            for name in names
        }
        rows.append(jpeg_driver.make_row(case, jpeg_race.Case([bytes(2000)], 256, 256, 2), entries))
    return {"settings": {"folder": "/private/pictures"}, "rows": rows}

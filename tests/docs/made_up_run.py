"""A GPU's report of `torchkeel bench`, built by the benchmarks' own code from made-up times."""

import json
from unittest import mock

from torchkeel.bench import harness, race, report
from torchkeel.bench.jpeg import pictures
from torchkeel.cli import common, make_parser
from torchkeel.cli.bench import everything
from torchkeel.topology import Transfer

RATIO = 3  # Of the fastest peer.
# Our own calls, in a peer's place.
BASELINES = (
    "unpaged",
    "two calls",
    "tenfold",
    "bfloat16",
    "idle",
    "photograph",
    "synthetic",
)
FASTER = "float8", "sparse"  # Than our usual call.
PROBED = {
    **dict.fromkeys(["seconds", "next_seconds", "compiles", "disk_hits", "first_call"], 2),
    **dict.fromkeys(["out_features", "in_features", "bytes", "bytes_per_element"], 1),
    "lengths": [1, 2],
    "extra_bytes": [2**20, 2**21],
    "score_matrix_bytes": [1, 4],
    **dict.fromkeys(["new_lengths", "new_captured_values"], 0),
}


class MadeUpWorker:
    """Gives figures for whatever it is asked to measure."""

    def __init__(self, *arguments):
        self.process, self.close = mock.Mock(), mock.Mock()

    def call(self, function, subject=None, *rest):
        if function is race.prepare:
            return {}
        if function is not race.race:
            return PROBED
        others = [*subject.peers, *(x for x in subject.ours if x.name in BASELINES)]
        return {
            x.name: entry(1 / RATIO if x.name in FASTER else RATIO if x in others else 1)
            for x in subject.contenders
        }


def entry(time):
    sizes = dict.fromkeys(["batch", "heads", "key_heads", "keys", "length"], 8)
    figures = "peak_bytes kept_bytes forward_ms forward_tflops backward_tflops microseconds tflops"
    rates = "bytes_per_second rated_bytes_per_second share_of_rated images_per_second equal_images"
    return race.entry(
        **dict.fromkeys(figures.split(), time),
        **dict.fromkeys(rates.split(), 1),
        backward_ms=2 * time,
        milliseconds=3 * time,
        tokens=1000 * time,
        shape=sizes,
    )


def made_up_family(*words, device="cuda"):
    """The report of `torchkeel bench` with these words, where every optional peer is installed."""
    arguments = make_parser().parse_args(["bench", *words])
    with (
        mock.patch.object(harness, "Worker", MadeUpWorker),
        mock.patch.object(harness, "is_installed", return_value=True),
        mock.patch.object(common, "choose_device", return_value=(device, None)),
        mock.patch.object(pictures, "LARGE", (16, 16)),
        mock.patch.object(pictures, "noise", return_value=pictures.noise(16, 16, 0)),
        mock.patch.object(common, "emit") as emit,
        mock.patch("torchkeel.bench.attention.explain", return_value=mock.Mock(backend="sm90")),
        mock.patch("torchkeel.bench.attention.layers.Layer.random_inputs", return_value=[]),
        mock.patch("torchkeel.bench.models.importlib"),
        mock.patch("torch.cuda.mem_get_info", return_value=(0, 0)),
        mock.patch("torch.cuda.get_device_name", return_value="Made-up GPU"),
    ):
        arguments.run(arguments)
    return json.loads(common.to_json(emit.call_args.args[0]))


def made_up_run():
    transfer = Transfer(None, 0, False, 5e10, 9e-6)
    reports = {
        **{name: made_up_family(name) for name in ("attention", "sparse", "rnn", "jpeg", "models")},
        "topology": {"transfers": [transfer._asdict()], "devices": [{"uuid": "private"}]},
        "attention-cpu": made_up_family("attention", device="cpu"),
        "sparse-cpu": made_up_family("sparse", device="cpu"),
        "demo": {
            "torchkeel": {"tokens_per_second": 3e6},
            "pytorch": {"tokens_per_second": 1e6},
            "largest_loss_difference": 1e-4,
        },
    }
    assert reports.keys() == everything.PARTS.keys()
    reports["jpeg"]["settings"]["folder"] = "/private/pictures"
    with mock.patch("torch.cuda.get_device_name", return_value="Made-up GPU"):
        return {
            **report.environment("cuda"),
            "parts": {k: {"report": x} for k, x in reports.items()},
        }

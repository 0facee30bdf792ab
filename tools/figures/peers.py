"""The peers' names in the docs, and which of them ran."""

from markdown_text import listed

NAMES = {
    "FA4": "FlashAttention-4",
    "torch": "torch's `varlen_attn`",
    "flex": "compiled FlexAttention",
    "flex FLASH": "FlexAttention's `FLASH` back end",
    "cusparselt": "cuSPARSELt",
    "fp8_fast": "dense FP8",
    "linear": "bfloat16 `nn.Linear`",
    "torchvision_gpu": "torchvision on the GPU",
    "nvimagecodec": "nvImageCodec",
    "cuDNN tf32": "cuDNN without resets",
    "loop tf32": "a loop over steps",
    "TorchRL tf32": "TorchRL",
    "efficient": "SDPA's memory-efficient back end",
    "bfloat16": "torchkeel in bfloat16",
    "ours": "torchkeel in 16 bits",
    "idle": "an idle host",
    "photograph": "a photograph",
    "synthetic": "a batch that is ready",
    "default": "the same batch padded",
}


def name_of(peer):
    return NAMES.get(peer, peer)


def the_fastest_of(peers):
    """As a phrase."""
    names = listed([*map(name_of, peers)])
    return (
        names if len(peers) == 1 else f"the {'faster' if len(peers) == 2 else 'fastest'} of {names}"
    )


def of_attention_row(suite, row):
    """The entries of a row's peers. A report may name just one, for the whole suite."""
    return row.get("peers", {suite["peer"]: row["peer"]})


def that_ran(fields, measure):
    """The names that have this figure in any of the fields of entries."""
    return list({name: None for field in fields for name in field if field[name].get(measure)})

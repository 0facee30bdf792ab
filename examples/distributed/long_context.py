"""Trains a small transformer on sequences that are spread over all ranks.

    torchrun --standalone --nproc-per-node 2 examples/distributed/long_context.py

It uses a GPU for each rank if there are enough, and otherwise the CPU. A sequence is several
documents, each of which repeats a short phrase. The losses are the same for any number of ranks.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeel.attention import create_block_mask, mods
from torchkeel.distributed import SequenceLayout, context_parallel_attention

VOCABULARY, PHRASE, DOCUMENTS = 32, 4, 4
HEADS, HEAD_DIM, REACH = 2, 64, 8
WIDTH = HEADS * HEAD_DIM


class Model(nn.Module):
    """Only the attention looks across tokens, so nothing else knows that they are sharded."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.relative_bias = nn.Parameter(torch.zeros(HEADS, 2 * REACH + 1))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens, mask, layout):
        heads = self.projection(self.embedding(tokens)).unflatten(2, (3, HEADS, HEAD_DIM))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        bias = mods.relative_bias(self.relative_bias)
        output = context_parallel_attention(query, key, value, bias, mask_mod=mask, layout=layout)
        return self.head(output.transpose(1, 2).flatten(2))


def whole_sequence(length, device):
    """Tokens, their successors and the documents' offsets. Ranks seeded alike make the same."""
    offsets = torch.cat([torch.zeros(1), torch.rand(DOCUMENTS - 1) * length]).long().sort().values
    phrases = torch.randint(VOCABULARY, (DOCUMENTS, PHRASE))
    document, place = mods.document_ids(offsets, length), torch.arange(length)
    tokens, targets = (phrases[document, (place + ahead) % PHRASE] for ahead in (0, 1))
    return tokens[None].to(device), targets[None].to(device), offsets.to(device)


def train(options, device):
    torch.manual_seed(0)
    model = DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    length, ranks = options.length, dist.get_world_size()
    for step in range(options.steps):
        tokens, targets, offsets = whole_sequence(length, device)
        mask = mods.packed_documents(offsets, length, within=mods.causal())
        survey = create_block_mask(mask, None, None, length, length, device)
        layout = SequenceLayout.balanced(survey, length, ranks)

        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(layout.shard(tokens, 1), mask, layout)
        own_targets = layout.shard(targets, 1)
        loss = nn.functional.cross_entropy(logits[0].float(), own_targets[0], reduction="sum")
        # DDP averages over ranks, which may hold different numbers of tokens.
        (loss * ranks / length).backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach() / length
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total:.4f}, blocks on each rank {layout.work(survey)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=2048, help="tokens in the whole sequence")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train a small CTC model on letters, with speeds, rooms, noise and masks, on several ranks.

torchrun --nproc-per-node 2 ctc.py train.jsonl musan/noise RIRS_NOISES/simulated_rirs
"""

import sys

import torch
from torch import distributed, nn

import torchdata_ext as tx

corpus, noise, rooms = sys.argv[1:]
distributed.init_process_group()
torch.manual_seed(0)
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", distributed.get_node_local_rank())

steps = [tx.Reverb(rooms), tx.AddNoise(noise), tx.LogMel.lhotse(), tx.SpecAugment()]
speech = tx.SeqbinAudioDataset(corpus, sample_rate=16_000, speed=(0.9, 1, 1.1), transform=steps)
batches = tx.BucketBatchSampler(speech.durations, max_batch_length=30, distributed=True)
loader = tx.DataLoader(
    speech, batch_sampler=batches, collate_fn=tx.PadCollate(), num_workers=2, seeding="batch"
)
letters = ["<blank>", *sorted(set().union(*speech.column("text")))]

layers = [nn.BatchNorm1d(80), nn.Conv1d(80, 128, 11, padding=5), nn.GELU()]
model = nn.Sequential(*layers, nn.Conv1d(128, len(letters), 1)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(5):
    for batch in loader:
        scores = model(batch["features"].to(device).mT).permute(2, 0, 1).log_softmax(-1)
        targets = torch.tensor(list(map(letters.index, "".join(batch["text"]))), device=device)
        lengths = batch["features_lengths"].tolist(), list(map(len, batch["text"]))
        loss = nn.functional.ctc_loss(scores, targets, *lengths, zero_infinity=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {distributed.get_rank()}, epoch {epoch}: loss {loss.item():.3f}", flush=True)
distributed.destroy_process_group()

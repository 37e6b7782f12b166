"""Train speaker embeddings on P × K batches of crops, and score trials of unseen speakers.

python speakers.py voxceleb1/wav    # The recordings are SPEAKER/VIDEO/CLIP.wav.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchdata_ext as tx

torch.manual_seed(0)
speech = tx.SeqbinAudioDataset(sys.argv[1], sample_rate=16_000, transform=tx.LogMel.lhotse())
speakers = np.array([Path(file).parts[-3] for file in speech.column("audio.file")])
is_unseen = np.isin(speakers, np.unique(speakers)[::4])
train = speech.subset(~is_unseen, speed=(0.95, 1, 1.05), crop=2, short="repeat")

P, K = 8, 4
mix = tx.Mix([Path(file).parts[-3] for file in train.column("audio.file")], together=K)
batches = tx.BucketBatchSampler(train.durations, batch_size=P * K, mix=mix)
loader = tx.DataLoader(train, batch_sampler=batches, collate_fn=tx.PadCollate(), num_workers=2)

layers = [nn.BatchNorm1d(80), nn.Conv1d(80, 128, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(5):
    for batch in loader:
        voices = model(batch["features"].mT).view(P, K, -1)  # A speaker's K crops come together.
        scores = torch.cosine_similarity(voices[:, :1], voices[None, :, 1:].mean(2), dim=-1)
        loss = nn.functional.cross_entropy(10 * scores, torch.arange(P))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

# The trials are all pairs among at most 2,000 whole recordings.
test = np.random.default_rng(0).permutation(np.flatnonzero(is_unseen))[:2000]
with torch.no_grad():
    voices = torch.cat([model.eval()(one["features"].T[None]) for one in speech.subset(test)])
voices, (a, b) = nn.functional.normalize(voices).numpy(), np.triu_indices(len(test), 1)
is_same = (speakers[test[a]] == speakers[test[b]])[np.argsort((voices @ voices.T)[a, b])]
missed, accepted = is_same.cumsum() / is_same.sum(), 1 - (~is_same).cumsum() / (~is_same).sum()
print(f"equal error rate {np.maximum(missed, accepted).min():.1%} in {len(a):,} trials")

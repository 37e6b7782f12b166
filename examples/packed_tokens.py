"""Train a small language model on a codec's tokens, packed end to end in rows without padding.

python packed_tokens.py train.jsonl, whose lines have "codes": a .npy file or a list, of 0 to 1023
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torchdata_ext as tx


def as_arguments(sample):
    return {"input_ids": sample["codes"], "labels": sample["codes"]}


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokens = tx.SeqbinAudioDataset(
    sys.argv[1], array_fields=["codes"], columns={"audio": None}, transform=as_arguments
)
rows = tx.BucketBatchSampler(tokens.lengths("codes"), max_batch_length=1024, pack=True)
loader = tx.DataLoader(tokens, batch_sampler=rows, collate_fn=tx.PackCollate(), num_workers=2)
print(f"{len(tokens)} utterances in {len(rows)} rows, which are {1 - rows.padding:.1%} full")

sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(3):
    for batch in tx.DevicePrefetcher(loader, device):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

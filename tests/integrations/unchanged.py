"""Training scripts that know nothing of this package.

Each rank writes down its batches, weights and random state.
"""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

seen = []


class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = torch.rand(3) + random.random() + np.random.rand()
        return {"x": noise, "labels": index}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))

    def forward(self, x, labels):
        seen.append([labels.tolist(), x.tolist()])
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


def write_down(rank, model):
    weights = [parameter.tolist() for parameter in model.parameters()]
    draws = [random.random(), np.random.rand(), torch.rand(()).item()]
    Path(f"rank{rank}.json").write_text(
        json.dumps({"seen": seen, "weights": weights, "draws": draws})
    )


def trainer():
    from transformers import Trainer, TrainingArguments, set_seed

    for resume in (None, "out/checkpoint-4"):
        set_seed(0)
        arguments = TrainingArguments(
            "out",
            num_train_epochs=2,
            per_device_train_batch_size=4,
            dataloader_num_workers=2,
            dataloader_persistent_workers=resume is None,
            eval_strategy="epoch",
            save_steps=4,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        model = Model()
        Trainer(model, arguments, train_dataset=Noisy(), eval_dataset=Noisy()).train(resume)
    write_down(arguments.process_index, model)


def accelerate():
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator = Accelerator(cpu=True)
    set_seed(0, device_specific=True)
    model, loader = Model(), DataLoader(Noisy(), 4, shuffle=True, num_workers=2)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.01), loader
    )
    for epoch in (loader, loader, accelerator.skip_first_batches(loader, 1)):
        for batch in epoch:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            seen.append([accelerator.gather_for_metrics(batch["labels"]).tolist()])
    write_down(accelerator.process_index, model)
    accelerator.wait_for_everyone()  # So that no rank leaves the group while another still uses it.
    accelerator.end_training()


def lightning(strategy):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def on_train_end(self):
            write_down(self.global_rank, self)

    for epochs, resume in ((2, None), (3, "last.ckpt")):
        lightning.seed_everything(0, workers=True)
        devices = {
            "strategy": strategy,
            "devices": 1 if strategy == "auto" else 2,
            "accelerator": "cpu",
        }
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        job = lightning.Trainer(max_epochs=epochs, **devices, **quiet)
        train = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
        job.fit(Module(), train, DataLoader(Noisy(), 8, num_workers=1), ckpt_path=resume)
        job.save_checkpoint("last.ckpt")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    globals()[sys.argv[1]](*sys.argv[2:])

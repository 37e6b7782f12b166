"""Fine-tune Whisper on a Hugging Face dataset, and score what it generates by word error rate.

python finetune_whisper.py FOLDER, where save_to_disk() wrote the splits "train" and "test"
"""

import sys

from torchmetrics.functional.text import word_error_rate
from transformers import Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperTokenizer

import torchdata_ext as tx
from torchdata_ext.integrations import LoaderTrainer

name, task = "openai/whisper-tiny", {"language": "en", "task": "transcribe"}
tokenizer = WhisperTokenizer.from_pretrained(name, **task)
model = WhisperForConditionalGeneration.from_pretrained(name)
model.generation_config.update(**task)


def with_labels(sample):
    tokens = tokenizer(sample["text"]).input_ids
    return sample | {"labels": tokens[1:]}  # The model puts the first token back itself.


def score(output):
    texts = []
    for tokens in (output.predictions, output.label_ids):
        tokens[tokens == -100] = tokenizer.pad_token_id
        texts.append(tokenizer.batch_decode(tokens, skip_special_tokens=True, normalize=True))
    return {"wer": word_error_rate(*texts).item()}


steps = [tx.LogMel.whisper(layout="model"), with_labels]
options = {"sample_rate": 16_000, "max_duration": 30, "transform": steps}
train = tx.SeqbinAudioDataset(sys.argv[1], split="train", **options)
test = tx.SeqbinAudioDataset(sys.argv[1], split="test", **options)
collate = tx.PadCollate(pad_value={"labels": -100}, lengths=False)
trainer = LoaderTrainer(
    model,
    Seq2SeqTrainingArguments(
        "whisper", learning_rate=1e-5, eval_strategy="epoch", predict_with_generate=True
    ),
    train_loader=tx.DataLoader(train, 8, shuffle=True, collate_fn=collate, num_workers=2),
    eval_loader=tx.DataLoader(test, 8, collate_fn=collate, num_workers=2),
    compute_metrics=score,
)
trainer.train()

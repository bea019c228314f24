"""Fine-tunes a language model on a UTF-8 text file, with steadfuse's ops and optimizer.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt tuned
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import steadfuse as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("text", type=Path)
parser.add_argument("out", help="the folder for the tuned model")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
parser.add_argument("--fp8", action="store_true")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer(args.text.read_text("utf-8-sig")).input_ids)
if len(ids) < args.length:
    parser.error(f"the text has {len(ids)} tokens, which is less than --length")
data = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.length, args.length)]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)  # And saved so
sf.accelerate(model, recipe=sf.quant.CurrentScaling() if args.fp8 else None)
print(sf.explain_accelerate(model))

on_gpu = torch.cuda.is_available()
settings = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=8 if on_gpu else 2,
    bf16=on_gpu,
    max_grad_norm=0,  # The optimizer clips.
    logging_steps=10,
)
optimizer = sf.optim.FusedAdam, {"lr": 5e-5, "max_grad_norm": 1.0}
trainer = Trainer(model, settings, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
trainer.train()
trainer.save_model()
tokenizer.save_pretrained(args.out)

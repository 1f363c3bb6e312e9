"""The outputs of timm and transformers, for `ports.py`."""

import json
import sys

import numpy as np
import timm
import torch
import transformers

resnet_name, images_path, bert_name, tokens, *texts = sys.argv[1:]
torch.set_grad_enabled(False)

resnet = timm.create_model(f"hf_hub:{resnet_name}", pretrained=True, num_classes=0).eval()
mean, stddev = (torch.tensor(resnet.pretrained_cfg[name]) for name in ("mean", "std"))
images = (torch.from_numpy(np.load(images_path)) - mean) / stddev

tokenizer = transformers.AutoTokenizer.from_pretrained(bert_name)
options = {"max_length": int(tokens), "padding": "max_length", "truncation": True}
inputs = tokenizer(texts, return_tensors="pt", **options)
states = transformers.AutoModel.from_pretrained(bert_name).eval()(**inputs).last_hidden_state
mask = inputs["attention_mask"][..., None]

outputs = {
    resnet_name: resnet(images.permute(0, 3, 1, 2)),
    bert_name: (states * mask).sum(1) / mask.sum(1),
}
print(json.dumps({name: x.tolist() for name, x in {**inputs, **outputs}.items()}))

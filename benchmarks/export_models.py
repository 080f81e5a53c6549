"""Export twelve PyTorch models with seeded random weights, their inputs and a manifest, as the suite `other`.

    python benchmarks/export_models.py DIRECTORY [NAME ...]

It needs torch, torchvision, timm, transformers and onnxscript. It does not import nnrt, and downloads nothing.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import transformers
from torch import nn
from torchvision import models

SUITE = "other"
OPSET = 18
CALIBRATION_BATCH_SIZE = 4
VOCABULARY_SIZE = 8000
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


class FirstOutput(nn.Module):
    """Passes its inputs to `model` as `input_names`, and returns the first value of the resulting mapping."""

    def __init__(self, model, *input_names):
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs):
        return next(iter(self.model(**dict(zip(self.input_names, inputs, strict=True))).values()))


class SuperResolution(nn.Module):
    """The compact network of Real-ESRGAN: convolutions with PReLU, a pixel shuffle and an upsampled residual."""

    def __init__(self, channel_count=64, layer_count=8, scale=4):
        super().__init__()
        layers = []
        for input_count in [3] + [channel_count] * layer_count:
            layers += [nn.Conv2d(input_count, channel_count, 3, padding=1), nn.PReLU(channel_count)]
            nn.init.kaiming_normal_(layers[-2].weight, a=0.25)
        self.body = nn.Sequential(*layers, nn.Conv2d(channel_count, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))
        self.upsample = nn.Upsample(scale_factor=scale)

    def forward(self, image):
        return self.body(image) + self.upsample(image)


class LstmTagger(nn.Module):
    """Two bidirectional LSTM layers that give each token's log-probabilities of `tag_count` tags."""

    def __init__(self, width=256, tag_count=17):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.classifier = nn.Linear(2 * width, tag_count)

    def forward(self, tokens):
        return self.classifier(self.lstm(self.embedding(tokens))[0]).log_softmax(-1)


def build_segmenter():
    return FirstOutput(models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None), "x")


def build_text_model(model_class, **options):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_hidden_layers": 4}
    config = model_class.config_class(vocab_size=VOCABULARY_SIZE, **sizes, **options)
    return FirstOutput(model_class(config), "input_ids", "attention_mask")


def build_conformer():
    config = transformers.Wav2Vec2BertConfig(
        hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_hidden_layers=4, mask_time_prob=0.0
    )
    return FirstOutput(transformers.Wav2Vec2BertModel(config), "input_features")


def generate_normal(*shape, batch_size):
    return (torch.randn(batch_size, *shape),)


def generate_tokens(length, batch_size):
    return (torch.randint(1, VOCABULARY_SIZE, (batch_size, length)),)


def generate_masked_tokens(length, batch_size):
    return (*generate_tokens(length, batch_size), torch.ones(batch_size, length, dtype=torch.int64))


class Recipe(NamedTuple):
    build_model: Callable
    generate_inputs: Callable = partial(generate_normal, 3, 224, 224)
    uses_dynamo: bool = False
    """Whether to use the torch.export-based exporter, which is much slower than the TorchScript-based one."""


RECIPES = {
    "mobilenet_v3": Recipe(models.mobilenet_v3_large, uses_dynamo=True),
    "regnet_y": Recipe(models.regnet_y_800mf),
    "shufflenet_v2": Recipe(models.shufflenet_v2_x1_0),
    "densenet121": Recipe(models.densenet121),
    "swin_tiny": Recipe(partial(timm.create_model, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2))),
    "mobilevit_xs": Recipe(partial(timm.create_model, "mobilevit_xs"), partial(generate_normal, 3, 256, 256)),
    "deeplab_v3": Recipe(build_segmenter, partial(generate_normal, 3, 320, 320)),
    "super_resolution": Recipe(SuperResolution, partial(generate_normal, 3, 96, 96), uses_dynamo=True),
    "deberta_v3": Recipe(
        partial(
            build_text_model,
            transformers.DebertaV2Model,
            relative_attention=True,
            position_buckets=256,
            pos_att_type=["p2c", "c2p"],
            position_biased_input=False,
            share_att_key=True,
            norm_rel_ebd="layer_norm",
        ),
        partial(generate_masked_tokens, 128),
    ),
    "clip_text": Recipe(
        partial(build_text_model, transformers.CLIPTextModelWithProjection, bos_token_id=0, eos_token_id=2),
        partial(generate_masked_tokens, 77),
        uses_dynamo=True,
    ),
    "conformer": Recipe(build_conformer, partial(generate_normal, 200, 160)),
    "lstm_tagger": Recipe(LstmTagger, partial(generate_tokens, 64)),
}


@torch.no_grad()
def calibrate_model(model, inputs):
    """Perturb constant-initialized parameters, and set batch normalizations' statistics to those of `inputs`.

    Exporters drop or merge parameters that are all zeros or ones, and uncalibrated activations vanish or overflow.
    """
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.eval()
    for module in model.modules():
        if isinstance(module, BATCH_NORMS):
            module.train().momentum = 1.0
    model(*inputs)
    model.eval()


def export_model(recipe, path):
    torch.manual_seed(0)
    model = recipe.build_model()
    calibrate_model(model, recipe.generate_inputs(batch_size=CALIBRATION_BATCH_SIZE))
    inputs = recipe.generate_inputs(batch_size=1)
    torch.onnx.export(
        model, inputs, path, opset_version=OPSET, dynamo=recipe.uses_dynamo, external_data=False, verbose=False
    )
    np.savez(f"{path}.npz", **{f"in_{index}": tensor.numpy() for index, tensor in enumerate(inputs)})


def write_manifest(directory):
    paths = [directory / f"{name}.onnx" for name in RECIPES]
    entries = [{"file": path.name, "suite": SUITE, "origin": "exported"} for path in paths if path.exists()]
    (directory / "manifest.json").write_text(json.dumps(entries, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="is created if missing; its manifest.json is overwritten")
    parser.add_argument("names", nargs="*", choices=RECIPES, metavar="NAME", help="%(choices)s (default: all)")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for name in options.names or RECIPES:
        path = options.directory / f"{name}.onnx"
        export_model(RECIPES[name], path)
        write_manifest(options.directory)
        print(path, flush=True)


if __name__ == "__main__":
    main()

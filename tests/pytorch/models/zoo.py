"""Small models with random weights, each with a batch to train on. Most are other people's code."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from ranks.small_resnet import small_resnet
from torch import nn

VOCABULARY, BATCH, LENGTH = 50, 2, 9


class Task(NamedTuple):
    model: nn.Module
    batch: dict[str, torch.Tensor]
    # Takes the model and the batch, on any device.
    loss: Callable


def text(padded=True):
    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    mask[0, -3:] = not padded
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def pictures(size=32):
    return {"pixel_values": torch.randn(BATCH, 3, size, size), "labels": torch.tensor([0, 1])}


def own_loss(model, batch):
    return model(**batch).loss


def classification_loss(model, batch):
    return F.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def from_transformers(class_name, make_batch=text, dropout=0.0, **settings):
    import transformers

    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    return Task(model_class(config), make_batch(), own_loss)


def from_timm(name, size=32, **settings):
    import timm

    return Task(timm.create_model(name, num_classes=2, **settings), pictures(size), classification_loss)


def resnet():
    return Task(small_resnet(num_classes=2), pictures(), classification_loss)


def recurrent(kind):
    layers = [nn.Embedding(VOCABULARY, 8, padding_idx=0), kind(8, 12, 2, bidirectional=True), nn.Linear(24, VOCABULARY)]

    def loss(model, batch):
        embed, recur, predict = model
        packed = nn.utils.rnn.pack_padded_sequence(embed(batch["input_ids"]), [6, LENGTH], True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(recur(packed)[0], batch_first=True)
        return F.cross_entropy(predict(states).transpose(1, 2), batch["labels"])

    return Task(nn.ModuleList(layers), text(), loss)


def unet():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 1, 1, padding_mode="reflect"), nn.GroupNorm(2, outputs), nn.SiLU()
        )

    layers = [block(3, 4), block(4, 8), block(8, 8), nn.ConvTranspose2d(16, 4, 2, 2), nn.Conv2d(8, 3, 1)]

    def loss(model, batch):
        top = model[0](batch["pixel_values"])
        middle = model[1](F.max_pool2d(top, 2))
        bottom = F.interpolate(model[2](F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        scores = model[4](torch.cat([model[3](torch.cat([bottom, middle], 1)), top], 1))
        return F.cross_entropy(scores, batch["labels"], label_smoothing=0.1)

    return Task(nn.ModuleList(layers), pictures(16) | {"labels": torch.randint(3, (BATCH, 16, 16))}, loss)


def torchs_transformer():
    def loss(model, batch):
        causal = model.generate_square_subsequent_mask(LENGTH, device=batch["source"].device)
        padding = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], batch["padding"])
        output = model(batch["source"], batch["target"], tgt_mask=causal, tgt_is_causal=True, **padding)
        return F.smooth_l1_loss(output, batch["target"])

    batch = {"source": torch.randn(BATCH, LENGTH, 16), "target": torch.randn(BATCH, LENGTH, 16)}
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)
    return Task(model, batch | {"padding": text()["attention_mask"] == 0}, loss)


def dlrm_loss(pooled, dense, top, labels):
    """Each pair of features interacts through its dot product."""
    features = torch.stack([dense, *pooled], 1)
    rows, columns = torch.tril_indices(features.shape[1], features.shape[1], -1, device=dense.device)
    interactions = (features @ features.mT)[:, rows, columns]
    return F.binary_cross_entropy(top(torch.cat([dense, interactions], 1)).sigmoid(), labels)


def dlrm():
    tables = [
        nn.EmbeddingBag(20, 8, mode="sum"),
        nn.EmbeddingBag(20, 8, mode="mean"),
        nn.EmbeddingBag(20, 8, mode="max"),
    ]

    def loss(model, batch):
        bottom, top, *bags = model
        pooled = [bag(batch["indices"], batch["offsets"]) for bag in bags]
        return dlrm_loss(pooled, bottom(batch["dense"]).relu(), top, batch["labels"])

    batch = {"indices": torch.randint(20, (9,)), "offsets": torch.tensor([0, 4, 4, 7]), "dense": torch.randn(4, 3)}
    return Task(nn.ModuleList([nn.Linear(3, 8), nn.Linear(14, 1), *tables]), batch | {"labels": torch.rand(4, 1)}, loss)


def speech():
    return {"input_features": torch.randn(BATCH, 8, 20), "labels": text()["labels"]}


def waveforms():
    return {"input_values": torch.randn(BATCH, 200), "labels": text()["labels"]}


def captioned_pictures():
    return {"input_ids": text()["input_ids"], "pixel_values": pictures()["pixel_values"], "return_loss": True}


def segmented_pictures():
    return pictures(64) | {"labels": torch.randint(2, (BATCH, 64, 64))}


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = TOKENS | LAYERS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 4}
SEQUENCE_TO_SEQUENCE = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQUENCE_TO_SEQUENCE |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}


def transformer(class_name, settings, make_batch=text, **more):
    return functools.partial(from_transformers, class_name, make_batch, **(settings | more))


TASKS: dict[str, Callable[..., Task]] = {
    "resnet": resnet,
    "lstm": functools.partial(recurrent, nn.LSTM),
    "gru": functools.partial(recurrent, nn.GRU),
    "unet": unet,
    "transformer": torchs_transformer,
    "dlrm": dlrm,
    "gpt2": transformer("GPT2LMHeadModel", TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32),
    "llama": transformer("LlamaForCausalLM", DECODER, functools.partial(text, padded=False)),
    "bert": transformer("BertForMaskedLM", ENCODER),
    "bart": transformer("BartForConditionalGeneration", SEQUENCE_TO_SEQUENCE),
    "bloom": transformer("BloomForCausalLM", TOKENS, hidden_size=16, n_layer=2, n_head=2),
    "deberta": transformer("DebertaV2ForMaskedLM", ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "gemma2": transformer("Gemma2ForCausalLM", DECODER, sliding_window=4),
    "gpt_neox": transformer("GPTNeoXForCausalLM", ENCODER),
    "mamba": transformer("MambaForCausalLM", TOKENS, hidden_size=16, state_size=4, num_hidden_layers=2),
    "mixtral": transformer("MixtralForCausalLM", DECODER, num_local_experts=4, output_router_logits=True),
    "t5": transformer(
        "T5ForConditionalGeneration", TOKENS, d_model=16, d_kv=4, d_ff=32, num_layers=2, decoder_start_token_id=0
    ),
    "whisper": transformer(
        "WhisperForConditionalGeneration", SEQUENCE_TO_SEQUENCE, speech, num_mel_bins=8, max_source_positions=10
    ),
    "wav2vec2": transformer(
        "Wav2Vec2ForCTC",
        ENCODER | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "mask_time_prob": 0.0},
        waveforms,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    ),
    "clip": transformer("CLIPModel", {"text_config": ENCODER, "vision_config": PATCHES}, captioned_pictures),
    "vit": transformer("ViTForImageClassification", PATCHES, pictures),
    "dinov2": transformer("Dinov2ForImageClassification", PATCHES, functools.partial(pictures, 48)),
    "swin": transformer(
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8},
        pictures,
        depths=[2],
        num_heads=[2],
        window_size=4,
    ),
    "segformer": transformer(
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [2] * 4, "decoder_hidden_size": 8},
        segmented_pictures,
    ),
    "convnext": functools.partial(from_timm, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "mobilenet": functools.partial(from_timm, "mobilenetv3_small_050", 64),
}


def task(name, **settings):
    torch.manual_seed(0)
    return TASKS[name](**settings)

"""Tiny models of transformers, timm and torchvision, as tasks that give Oarlock no hints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision.models as tv
import transformers
from timm.models import efficientnet, maxxvit, mobilenetv3, nfnet, regnet
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.segmentation import deeplabv3
from torchvision.models.video.mvit import MSBlockConfig
from torchvision.ops import Conv2dNormActivation, StochasticDepth

import oarlock

VOCABULARY, CLASSES, END, IMAGE_TOKEN = 37, 3, 2, 3
# The short last batch leaves one of two ranks without samples.
SAMPLES = {"all": 10, "north": 6, "south": 4}


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    sample: Callable[[], dict]
    couples_samples: bool = False
    """A sample's loss depends on the others in its micro-batch, as it does with BatchNorm."""
    count: Callable[[dict], int] = lambda batch: len(next(iter(batch.values())))
    """What a micro-batch's loss is a mean over. Only the reference uses it, and only if samples are coupled."""


class Training(oarlock.Task):
    """Dropout is off. The loss is the library's own, or else a cross-entropy."""

    def __init__(self, name: str, silo: str = "all", pad_to_multiple_of: int = 1):
        self.name, self.silo, self.multiple = name, silo, pad_to_multiple_of
        self.takes_labels = name.startswith("transformers")

    def contract(self):
        return oarlock.Contract(arguments=["name"])

    def model(self):
        model = MODELS[self.name].build()
        for module in model.modules():
            if isinstance(module, nn.Dropout | StochasticDepth):
                module.p = 0.0
            elif isinstance(module, timm.layers.DropPath):
                module.drop_prob = 0.0
        # Zero biases, unit norms and branches that start at zero would hide mistakes.
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        return model

    def dataset(self, split):
        with torch.random.fork_rng([]):
            torch.manual_seed(sum(f"{split} {self.silo}".encode()))
            return [MODELS[self.name].sample() for _ in range(SAMPLES[self.silo] if split == "train" else 4)]

    def collate(self, samples):
        def joined(key, values):
            if values[0].ndim != 1:
                return torch.stack(values)
            padding = -100 if key == "labels" else 0
            padded = pad_sequence(values, batch_first=True, padding_value=padding)
            return F.pad(padded, (0, -padded.shape[1] % self.multiple), value=padding)

        return {key: joined(key, [sample[key] for sample in samples]) for key in samples[0]}

    def inputs(self, batch):
        if not self.takes_labels:
            return batch["pixel_values"]
        return batch | {"return_loss": True} if "CLIP" in self.name else batch

    def loss(self, output, batch):
        if self.takes_labels:
            return output.loss
        heads = output.values() if isinstance(output, dict) else [output]
        return F.cross_entropy(sum(heads), batch["labels"])


class Detection(Training):
    """torchvision's detectors take lists, and return their losses in training only."""

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None

    def collate(self, samples):
        targets = [{key: sample[key] for key in ("boxes", "labels")} for sample in samples]
        return {"images": [sample["pixel_values"] for sample in samples], "targets": targets}

    def inputs(self, batch):
        return batch

    def loss(self, output, batch):
        return sum(output.values())


def task_class(name):
    return Detection if MODELS[name].sample is boxes else Training


def _words():
    return torch.randint(4, VOCABULARY, (int(torch.randint(6, 12, ())),))


def _text(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _pixels(*shape):
    return {"pixel_values": torch.randn(3, *shape, dtype=torch.float64)}


def _class():
    return {"labels": torch.randint(CLASSES, ())}


def next_words():
    """The first two words are a prompt. Hiding one makes the mask matter, as padding on the right would not."""
    sample = _text(ids := _words()) | {"labels": ids.masked_fill(torch.arange(len(ids)) < 2, -100)}
    sample["attention_mask"][1] = 0
    return sample


def masked_words():
    ids = _words()
    return _text(ids) | {"labels": ids.masked_fill(torch.arange(len(ids)) % 3 != 1, -100)}


def text_class():
    return _text(_words()) | _class()


def word_classes():
    return _text(ids := _words()) | {"labels": torch.randint(CLASSES, ids.shape)}


def answer_span():
    start = torch.randint(3, ())
    return _text(_words()) | {"start_positions": start, "end_positions": start + 2}


def translation():
    return _text(_words()) | {"labels": _words()}


def spectrogram():
    return {"input_features": torch.randn(8, 24, dtype=torch.float64), "labels": _words()}


def waveform():
    values = torch.randn(int(torch.randint(113, 129, ())), dtype=torch.float64)
    mask = torch.ones(len(values), dtype=torch.long)
    return {"input_values": values, "attention_mask": mask, "labels": _words()[3:]}


def caption():
    return _text(F.pad(_words(), (0, 1), value=END)) | _pixels(16, 16)


def image_chat():
    ids = F.pad(_words(), (4, 0), value=IMAGE_TOKEN)
    return _text(ids) | _pixels(16, 16) | {"labels": ids.masked_fill(ids == IMAGE_TOKEN, -100)}


def image(size):
    return lambda: _pixels(size, size) | _class()


def pixel_classes():
    return _pixels(32, 32) | {"labels": torch.randint(CLASSES, (32, 32))}


def video():
    return _pixels(4, 16, 16) | _class()


def boxes():
    corners = 12 * torch.rand(int(torch.randint(1, 4, ())), 2, dtype=torch.float64)
    labels = torch.randint(CLASSES, (len(corners),))
    return _pixels(32, 32) | {"boxes": torch.cat([corners, corners + 16], 1), "labels": labels}


def _without_dropout(config):
    for key, value in config.to_dict().items():
        if key in config.sub_configs and value:
            _without_dropout(getattr(config, key))
        elif "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def hugging_face(class_name, sample, sizes, **options):
    def build():
        kind = getattr(transformers, class_name)
        return kind(_without_dropout(kind.config_class(**sizes)))

    return Architecture(build, sample, **options)


LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END}
ENCODER = LAYERS | TOKENS | {"intermediate_size": 24, "max_position_embeddings": 32}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 4}
VISION = LAYERS | {"intermediate_size": 24, "image_size": 16, "patch_size": 8}
LABELS = {"num_labels": CLASSES}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 24}


def causal(family, sizes=DECODER, **changes):
    return hugging_face(f"{family}ForCausalLM", next_words, sizes | changes)


TRANSFORMERS = {
    "Llama": causal("Llama"),
    "Mistral": causal("Mistral", sliding_window=4),
    "Qwen2": causal("Qwen2", tie_word_embeddings=True),
    "Qwen3": causal("Qwen3"),
    # In float64 its own attention gives NaN where a window holds nothing but padding, so the window stays long.
    "Gemma 2": causal("Gemma2"),
    "Gemma 3": causal("Gemma3", **WINDOW),
    "Phi-3": causal("Phi3"),
    "OLMo 2": causal("Olmo2"),
    "GPT-2": hugging_face("GPT2LMHeadModel", next_words, LAYERS | TOKENS | {"n_positions": 32}),
    "GPT-NeoX": causal("GPTNeoX", ENCODER, hidden_size=32),
    "OPT": causal("OPT", ENCODER, ffn_dim=24, word_embed_proj_dim=8),
    "BLOOM": causal("Bloom", LAYERS | TOKENS),
    "Falcon": causal("Falcon", LAYERS | TOKENS),
    "Mamba": causal("Mamba", TOKENS, hidden_size=16, num_hidden_layers=2, state_size=4),
    "Mixtral": causal("Mixtral", num_local_experts=4, **EXPERTS),
    "Qwen3-MoE": hugging_face(
        "Qwen3MoeForCausalLM",
        next_words,
        DECODER | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "output_router_logits": True},
        couples_samples=True,
        count=lambda batch: int((batch["labels"][:, 1:] != -100).sum()),
    ),
    "DeepSeek-V3": causal(
        "DeepseekV3",
        ENCODER
        | EXPERTS
        | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 8},
        first_k_dense_replace=1,
        num_key_value_heads=4,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=4,
    ),
    "gpt-oss": causal("GptOss", num_local_experts=4, **EXPERTS, **WINDOW),
    "BERT": hugging_face("BertForMaskedLM", masked_words, ENCODER),
    "RoBERTa": hugging_face("RobertaForSequenceClassification", text_class, ENCODER | LABELS),
    # Its softmax over the positions includes the padding.
    "DistilBERT": hugging_face(
        "DistilBertForQuestionAnswering", answer_span, ENCODER | {"hidden_dim": 24}, couples_samples=True
    ),
    "DeBERTa-v2": hugging_face(
        "DebertaV2ForTokenClassification",
        word_classes,
        ENCODER
        | LABELS
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
        | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
    ),
    "ALBERT": hugging_face("AlbertForMaskedLM", masked_words, ENCODER | {"embedding_size": 8}),
    "ELECTRA": hugging_face(
        "ElectraForTokenClassification", word_classes, ENCODER | LABELS | {"embedding_size": 8}
    ),
    "ModernBERT": hugging_face(
        "ModernBertForMaskedLM",
        masked_words,
        ENCODER | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": END},
    ),
    "T5": hugging_face(
        "T5ForConditionalGeneration",
        translation,
        TOKENS
        | {
            "d_model": 16,
            "d_kv": 4,
            "d_ff": 24,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    "BART": hugging_face(
        "BartForConditionalGeneration", translation, SEQ2SEQ | {"max_position_embeddings": 32}
    ),
    "Whisper": hugging_face(
        "WhisperForConditionalGeneration",
        spectrogram,
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16},
    ),
    "wav2vec 2.0": hugging_face(
        "Wav2Vec2ForCTC",
        waveform,
        ENCODER
        | {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3), "feat_extract_norm": "layer"}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "do_stable_layer_norm": True}
        | {"apply_spec_augment": False, "ctc_loss_reduction": "mean"},
    ),
    "ViT": hugging_face("ViTForImageClassification", image(16), VISION | LABELS),
    "DINOv2": hugging_face("Dinov2ForImageClassification", image(24), VISION | LABELS),
    "Swin": hugging_face(
        "SwinForImageClassification",
        image(32),
        LABELS | {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
    ),
    "SegFormer": hugging_face(
        "SegformerForSemanticSegmentation",
        pixel_classes,
        LABELS
        | {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [2, 4], "mlp_ratios": [1, 1]}
        | {"decoder_hidden_size": 8},
    ),
    "CLIP": hugging_face(
        "CLIPModel",
        caption,
        {"text_config": ENCODER, "vision_config": VISION, "projection_dim": 8},
        couples_samples=True,
    ),
    "LLaVA": hugging_face(
        "LlavaForConditionalGeneration",
        image_chat,
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "image_seq_length": 4,
        },
    ),
}


def of_timm(name, size, **sizes):
    return Architecture(partial(timm.create_model, name, num_classes=CLASSES, **sizes), image(size))


def classifier(kind, size, *arguments, **sizes):
    return Architecture(partial(kind, *arguments, num_classes=CLASSES, **sizes), image(size))


def _blocks(*stages):
    return efficientnet.decode_arch_def([[stage] for stage in stages])


PATCHES = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 4}
TIMM = {
    "ResNet-D": of_timm("resnet26d", 64, layers=(2, 1, 1, 1), channels=(4, 4, 8, 8), stem_width=4),
    "ConvNeXt V2": of_timm("convnextv2_atto", 32, depths=(1, 2, 1, 1), dims=(8, 8, 8, 8)),
    "EfficientNet": Architecture(
        lambda: efficientnet.EfficientNet(
            _blocks("ds_r1_k3_s1_e1_c8_se0.25", "ir_r2_k3_s2_e2_c8_se0.25"),
            num_classes=CLASSES,
            num_features=16,
            stem_size=8,
            act_layer=nn.SiLU,
        ),
        image(16),
    ),
    "MobileNetV3": Architecture(
        lambda: mobilenetv3.MobileNetV3(
            _blocks("ds_r1_k3_s1_e1_c8_nre", "ir_r2_k5_s2_e2_c8_se0.25", "cn_r1_k1_s1_c16"),
            num_classes=CLASSES,
            num_features=16,
            stem_size=8,
            act_layer=nn.Hardswish,
        ),
        image(16),
    ),
    "RegNetY": classifier(
        regnet.RegNet,
        64,
        regnet.RegNetCfg(w0=8, wa=4.0, wm=1.4, group_size=8, depth=6, se_ratio=0.25, stem_width=8),
    ),
    "NFNet": classifier(
        nfnet.NormFreeNet,
        32,
        nfnet.NfCfg(
            depths=(1, 2),
            channels=(16, 32),
            stem_type="deep_quad",
            stem_chs=16,
            group_size=8,
            bottle_ratio=0.5,
            extra_conv=True,
            num_features=16,
            attn_layer="se",
            attn_kwargs={"rd_ratio": 0.5},
            skipinit=True,
        ),
    ),
    "ViT": of_timm("vit_tiny_patch16_224", 16, **PATCHES),
    "DeiT": of_timm("deit_tiny_distilled_patch16_224", 16, **PATCHES),
    "BEiT": of_timm("beit_base_patch16_224", 16, **PATCHES),
    "EVA-02": of_timm("eva02_tiny_patch14_224", 16, **PATCHES | {"embed_dim": 48}),
    "Swin": of_timm(
        "swin_tiny_patch4_window7_224",
        32,
        img_size=32,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(2, 4),
        window_size=4,
    ),
    "MLP-Mixer": classifier(timm.models.MlpMixer, 16, img_size=16, patch_size=4, num_blocks=2, embed_dim=16),
    "MaxViT": classifier(
        maxxvit.MaxxVit,
        32,
        maxxvit.MaxxVitCfg(
            embed_dim=(8, 16),
            depths=(1, 1),
            block_type=("M", "M"),
            stem_width=8,
            conv_cfg=maxxvit.MaxxVitConvCfg(expand_ratio=2.0),
            transformer_cfg=maxxvit.MaxxVitTransformerCfg(
                dim_head=4, window_size=(2, 2), rel_pos_type="bias"
            ),
        ),
        img_size=32,
    ),
}


def _backbone():
    backbone = nn.Sequential(Conv2dNormActivation(3, 8, stride=2), Conv2dNormActivation(8, 8, stride=2))
    backbone.out_channels = 8
    return backbone


def _deeplab():
    backbone = tv._utils.IntermediateLayerGetter(_backbone(), {"0": "aux", "1": "out"})
    head = nn.Sequential(deeplabv3.ASPP(8, (2, 3), out_channels=8), nn.Conv2d(8, CLASSES, 1))
    return deeplabv3.DeepLabV3(backbone, head, tv.segmentation.fcn.FCNHead(8, CLASSES))


def _retinanet():
    anchors = AnchorGenerator(((16,),), ((0.5, 1.0),))
    return tv.detection.RetinaNet(_backbone(), CLASSES, min_size=32, max_size=32, anchor_generator=anchors)


def _mvit():
    blocks = [
        MSBlockConfig(2, 8, 8, [3, 3, 3], [3, 3, 3], [1, 1, 1], [1, 2, 2]),
        MSBlockConfig(4, 8, 16, [3, 3, 3], [3, 3, 3], [1, 2, 2], [1, 1, 1]),
    ]
    return tv.video.MViT((16, 16), 4, blocks, True, False, True, True, num_classes=CLASSES)


TORCHVISION = {
    "ResNeXt": classifier(tv.ResNet, 64, tv.resnet.Bottleneck, [1, 1, 1, 1], groups=2, width_per_group=2),
    "DenseNet": classifier(
        tv.DenseNet, 32, growth_rate=4, block_config=(2, 2), num_init_features=8, bn_size=2
    ),
    "MobileNetV2": classifier(
        tv.MobileNetV2, 16, width_mult=0.25, inverted_residual_setting=[[1, 16, 1, 1], [2, 24, 2, 2]]
    ),
    "ShuffleNetV2": classifier(tv.ShuffleNetV2, 64, [2, 1, 1], [8, 8, 8, 8, 16]),
    "ViT": classifier(tv.VisionTransformer, 16, 16, 8, num_layers=2, num_heads=4, hidden_dim=16, mlp_dim=24),
    "Swin V2": classifier(
        tv.SwinTransformer,
        32,
        patch_size=[4, 4],
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 4],
        window_size=[4, 4],
        block=tv.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=tv.swin_transformer.PatchMergingV2,
    ),
    "DeepLabV3": Architecture(_deeplab, pixel_classes),
    "RetinaNet": Architecture(_retinanet, boxes),
    "MViT": Architecture(_mvit, video),
}
MODELS = {
    f"{library} {name}": architecture
    for library, models in (("transformers", TRANSFORMERS), ("timm", TIMM), ("torchvision", TORCHVISION))
    for name, architecture in models.items()
}

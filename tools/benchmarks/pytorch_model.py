"""The paper's model in plain PyTorch: the benchmark's baseline.

It has torchvision's Inception and separate region encoders, and takes the authors' state dict.
tests/test_pytorch_peers.py checks it against the reference outputs.
"""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

TASKS = {"VA": 1, "EXPR": 1, "AU": 12}  # queries
REGIONS = WIDTH = 24
HEADS = 4


def conv_norm_relu(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, padding=size // 2),
        nn.BatchNorm2d(outputs),
        nn.ReLU(True),
    ]


def inception() -> nn.Module:
    whole = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
    return nn.Sequential(*list(whole.children())[:15])  # up to Mixed_6e


class DINOv2(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        self.model = transformers.Dinov2Model(config)

    def forward(self, images: Tensor) -> Tensor:
        side = images.shape[-1] // 14
        return self.model(images).last_hidden_state[:, 1:].unflatten(1, (side, side)).movedim(3, 1)


class RegionEncoder(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.Conv1 = nn.Sequential(*conv_norm_relu(channels, WIDTH, 3))
        self.Conv2 = nn.Sequential(*conv_norm_relu(WIDTH, WIDTH, 1))
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.Conv2(self.Conv1(x)).mean(dim=(2, 3)))


class Interaction(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.AU_attention_convs = nn.Sequential(
            *conv_norm_relu(channels, 4 * REGIONS, 3), *conv_norm_relu(4 * REGIONS, REGIONS, 1)
        )
        self.AU_attention_map_module = nn.Sequential(nn.Conv2d(REGIONS, REGIONS, 1), nn.Sigmoid())
        self.AU_Metric_Modules = nn.ModuleList(RegionEncoder(channels) for _ in range(REGIONS))
        self.AU_MHA, self.other_MHA = (
            nn.TransformerEncoderLayer(WIDTH, HEADS, 1024, 0.1, "gelu", batch_first=True)
            for _ in range(2)
        )
        angles = torch.arange(REGIONS)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        gains = 1 + self.AU_attention_map_module(self.AU_attention_convs(features))
        regions = [
            encoder(features * gains[:, u, None])
            for u, encoder in enumerate(self.AU_Metric_Modules)
        ]
        tokens = functional.dropout(torch.stack(regions, 1) + self.positions, 0.3, self.training)
        return torch.cat([self.AU_MHA(tokens), self.other_MHA(tokens)], dim=1)


class TaskAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.W_Q, self.W_K, self.W_V = (nn.Linear(WIDTH, HEADS * WIDTH) for _ in range(3))
        self.linear = nn.Linear(HEADS * WIDTH, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        projected = (
            self.W_Q(queries).expand(len(tokens), -1, -1),
            self.W_K(tokens),
            self.W_V(tokens),
        )
        heads = (x.unflatten(2, (HEADS, WIDTH)).transpose(1, 2) for x in projected)
        mixed = functional.scaled_dot_product_attention(*heads)
        return self.layer_norm(self.linear(mixed.transpose(1, 2).flatten(2)))


class AUClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(WIDTH, TASKS["AU"])

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.fc.weight).sum(-1) + self.fc.bias


def smooth(features: Tensor, mu: Tensor, initial: Tensor, clip_length: int) -> Tensor:
    """TS over clips of one length. In closed form, so that no Python loop holds PyTorch back."""
    clips = features.unflatten(0, (-1, clip_length))
    keep, time = mu / (1 + mu), torch.arange(clip_length, device=features.device)
    shares = ((1 - keep) * keep ** (time[:, None] - time).clamp(min=0)).tril()
    opening = (keep ** (time + 1))[:, None, None] * initial
    return (torch.einsum("ts,csqd->ctqd", shares, clips) + opening).flatten(0, 1)


class TwoAspect(nn.Module):
    def __init__(self, backbone: str = "inception"):
        super().__init__()
        self.feature_extractor = inception() if backbone == "inception" else DINOv2()
        self.EmotionNet = Interaction(768 if backbone == "inception" else 384)
        for task, count in TASKS.items():
            setattr(self, f"{task}_q", nn.Parameter(torch.randn(1, count, WIDTH)))
            setattr(self, f"{task}_MHA", TaskAttention())
        self.temporal_u = nn.ParameterDict({task: torch.tensor(5.0) for task in TASKS})
        self.init_state = nn.ParameterDict({task: torch.ones(WIDTH) for task in TASKS})
        self.emotion_classifiers = nn.ModuleDict(
            {"VA": nn.Linear(WIDTH, 2), "EXPR": nn.Linear(WIDTH, 8), "AU": AUClassifier()}
        )

    def head(self, features: Tensor, clip_length: int) -> Tensor:
        """Gives [frames, 22] logits."""
        tokens, logits = self.EmotionNet(features), []
        for task in TASKS:
            v = getattr(self, f"{task}_MHA")(getattr(self, f"{task}_q"), tokens)
            f = smooth(v, self.temporal_u[task], self.init_state[task], clip_length)
            logits.append(self.emotion_classifiers[task](f).flatten(1).float())
        return torch.cat(logits, dim=1)

    def forward(self, images: Tensor, clip_length: int) -> Tensor:
        return self.head(self.feature_extractor(images), clip_length)


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    """BCE + CE + (1 - CCC) twice, for rows that have every label."""
    x, y = logits[:, :2], labels[:, :2]
    covariance = ((x - x.mean(0)) * (y - y.mean(0))).mean(0)
    spread = x.var(0, correction=0) + y.var(0, correction=0) + (x.mean(0) - y.mean(0)) ** 2
    return (
        functional.binary_cross_entropy_with_logits(logits[:, 10:], labels[:, 3:])
        + functional.cross_entropy(logits[:, 2:10], labels[:, 2].long())
        + (1 - 2 * covariance / spread).sum()
    )

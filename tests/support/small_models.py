"""Small models with random weights, and their traces."""

import pytest

from tensorop_cli.testing import capture

torch = pytest.importorskip("torch")
# Its threads spin as they wait, so beside other workers small models run ten times slower.
torch.set_num_threads(1)
nn, functional = torch.nn, torch.nn.functional
WIDTH, HEADS = 32, 2


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0.03, 1, WIDTH // HEADS // 2))

    def forward(self, x, positions):
        angles = (positions[:, None] * self.frequencies.float()).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale, self.sign, self.is_fused = (WIDTH // HEADS) ** -0.5, -1, False

    def forward(self, x, angles, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (t * angles[0] + self.turned(t) * angles[1] for t in (2 * q, k))
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        else:
            mixed = (q @ k.mT * self.scale + mask).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2)), None

    def turned(self, x):
        first, second = x.chunk(2, -1)
        return torch.cat((self.sign * second, first), -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.norm2, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.act, self.down, self.kept = nn.SiLU(inplace=True), nn.Linear(2 * WIDTH, WIDTH), 1

    def forward(self, x, angles, mask):
        x = x + self.attention(self.norm1(x), angles=angles, mask=mask)[0]
        return self.kept * x + self.down(self.act(self.up(self.norm2(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rotary = nn.Embedding(50, WIDTH), Rotary()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 50)

    @staticmethod
    def sample(length=12):
        return torch.randint(50, (1, length))

    def forward(self, tokens):
        x, length = self.embed(tokens), tokens.shape[1]
        angles = self.rotary(x, torch.arange(length))
        mask = torch.full((length, length), torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
        for block in self.blocks:
            x = block(x, angles, mask)
        return {"logits": self.head(x)}


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    @staticmethod
    def sample():
        return torch.randn(2, 3, 8, 8)

    def forward(self, image):
        x = self.relu(self.bn1(self.conv1(image)))
        y = self.bn2(self.conv2(x))
        y += x
        return self.relu(y)


def built(kind):
    torch.manual_seed(0)
    model = kind().eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if values.ndim == 1 and name.endswith(("weight", "running_var")):
            values.uniform_(0.5, 1.5)
        elif values.ndim == 1 and name.endswith(("bias", "running_mean")):
            values.normal_(0, 0.2)
    return model


def traced(path, kind=Decoder, dtype=torch.float32, change=None, x=None, **options):
    """`change` is applied to the model first."""
    model = built(kind).to(dtype)
    x = kind.sample() if x is None else x
    if change:
        change(model)
    with capture(model, path, **options):
        model(x.to(dtype) if x.is_floating_point() else x)
    return path


def setting(layer, **attributes):
    def change(model):
        for name, value in attributes.items():
            setattr(model.get_submodule(layer), name, value)

    return change


def one_plus_weight(layer):
    def change(model):
        norm = model.get_submodule(layer)
        norm.forward = lambda x: functional.rms_norm(x, (WIDTH,), 1 + norm.weight, norm.eps)

    return change

"""One small function for each way of reaching each rule. All take an `x` of shape (1, 4, 4, 4)."""

# ruff: noqa: E501

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def create_weights(x, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(x)


def second_operand(x):
    """A second varying operand."""
    return x.flip(1)


def make_positive(x):
    return x.abs() + 0.5


def create_inplace_case(change):
    def apply_change(x):
        y = x.clone()
        change(y)
        return y

    return apply_change


def create_attention_case(**options):
    return lambda x: F.scaled_dot_product_attention(x, second_operand(x), x.mT, **options)


def run_lstm(x):
    matrices = [
        create_weights(x, 12, 4),
        create_weights(x, 12, 3),
        create_weights(x, 12),
        create_weights(x, 12),
    ]
    state = [x.new_zeros(1, 4, 3)] * 2
    return torch.lstm(x[0], state, matrices, True, 1, 0.0, False, False, False)[0]


def run_gru(x):
    matrices = [
        create_weights(x, 9, 4),
        create_weights(x, 9, 3),
        create_weights(x, 9),
        create_weights(x, 9),
    ]
    return torch.gru(x[0], x.new_zeros(1, 4, 3), matrices, True, 1, 0.0, False, False, False)[0]


INDICES = torch.tensor([2, 0])
GRID = torch.tensor([2, 0, 3, 1]).expand(1, 4, 4, 4)
LOWER = torch.ones(4, 4, dtype=torch.bool).tril()
SHAPED = {1: lambda x: x[0], 2: lambda x: x, 3: lambda x: x[None]}

# fmt: off
LINEAR = {
    "sums": lambda x: torch.add(x, second_operand(x), alpha=2) - x.mean((2, 3), keepdim=True) + x.sum(),
    "negation": lambda x: 1 - (-x) / 3,
    "shapes": lambda x: x.permute(0, 2, 3, 1).reshape(16, 4).t().unsqueeze(0).squeeze().transpose(0, 1),
    "expand": lambda x: x[0, :, :1].expand(2, 4, 3, 4),
    "split": lambda x: x.split([1, 3], 1)[0] + x.chunk(4, 1)[2] + x.unbind(1)[1],
    "split of a permutation": lambda x: sum(w * part for w, part in enumerate(x.permute(2, 0, -1, 1).unbind(-2))),
    "unsafe split": lambda x: x.unsafe_split(2, 1)[0] + x.unsafe_split_with_sizes([2, 2], 1)[1],
    "join": lambda x: torch.stack([torch.cat([x, create_weights(x, 1, 2, 4, 4), x], 1)] * 2, -1),
    "strided": lambda x: x.as_strided((3, 5), (7, 2), 1),
    "cast": lambda x: x.to(torch.float64, copy=True).to(x.dtype),
    "index": lambda x: x[:, INDICES] + x.index_select(1, INDICES) + x.take(INDICES)[0],
    "gather": lambda x: x.gather(3, GRID) + x.scatter(3, GRID, second_operand(x)) + x.scatter_add(3, GRID, x),
    "index writes": lambda x: x.index_copy(1, INDICES, x[:, 2:]).index_add(1, INDICES, x[:, :2]).index_fill(2, INDICES, 1.0),
    "slice writes": lambda x: x.slice_scatter(x[:, :2], 1, 2).select_scatter(x[:, 3], 1, 0),
    "assignment": create_inplace_case(lambda y: y.__setitem__((slice(None), INDICES), y[:, 1:3] * 2)),
    "write to a view": create_inplace_case(lambda y: y[:, 1:3].add_(y[:, :1].clone()).mT.mul_(2)),
    "copy": create_inplace_case(lambda y: (y[:, 0].copy_(y[:, 1]), y[:, 2].fill_(3), y[:, 3, 0].zero_())),
    "out=": create_inplace_case(lambda y: torch.add(y[:, 0], y[:, 1], out=y[:, 2])),
    "mask": lambda x: x.masked_fill(LOWER, 2.0) + torch.where(LOWER, x, second_operand(x)),
    "moves": lambda x: x.roll(1, 2).rot90(1, (2, 3)).repeat(1, 2, 1, 1).cumsum(1),
    "triangles": lambda x: x.tril() + 2 * x.triu() + x.diagonal(0, 2, 3).diag_embed() + x[0, 0].trace(),
    "shuffles": lambda x: F.channel_shuffle(F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 2), 2),
    "windows": lambda x: F.fold(F.unfold(x, 2), 4, 2).unfold(2, 2, 1),
    "constant padding": lambda x: F.pad(x, (1, 2), value=3),
    **{f"{mode} padding {n}d": lambda x, mode=mode, n=n: F.pad(SHAPED[n](x), (1, 2) * n, mode)
       for mode in ("reflect", "replicate", "circular") for n in (1, 2, 3)},
    **{f"{mode} {n}d": lambda x, mode=mode, n=n: F.interpolate(SHAPED[n](x), 6, mode=mode)
       for n in (1, 2, 3) for mode in ("nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][n - 1])},
    "bicubic": lambda x: F.interpolate(x, 6, mode="bicubic"),
    **{f"antialiased {mode}": lambda x, mode=mode: F.interpolate(x, 3, mode=mode, antialias=True)
       for mode in ("bilinear", "bicubic")},
    "grid sample 2d": lambda x: F.grid_sample(x, create_weights(x, 1, 3, 3, 2) / 2, align_corners=True),
    "grid sample 3d": lambda x: F.grid_sample(x[None], create_weights(x, 1, 2, 2, 2, 3) / 2, align_corners=True),
    "average pooling": lambda x: F.avg_pool3d(F.avg_pool2d(x, 3, 1, 1), 2),
    "adaptive average": lambda x: F.adaptive_avg_pool3d(F.adaptive_avg_pool2d(x, 3), 2),
    "dense": lambda x: F.linear(x, create_weights(x, 3, 4), create_weights(x, 3)),
    "wide dense": lambda x: F.linear(x.repeat(1, 1, 1, 16), create_weights(x, 64, 64) / 8),
    "constant matrices": lambda x: create_weights(x, 3, 4) @ x @ create_weights(x, 4, 4, 2) + (create_weights(x, 2, 4) @ x[0, 0])[:, 0],
    "matrix and vector": lambda x: torch.addmv(x[0, 1, 0], x[0, 0], x[0, 2].mv(create_weights(x, 4)).detach() * 0 + 1),
    "convolution": lambda x: F.conv2d(x, create_weights(x, 6, 2, 3, 2), create_weights(x, 6), 1, (1, 0), (1, 2), 2),
    "overpadded convolution": lambda x: F.conv2d(x, create_weights(x, 2, 4, 1, 1), padding=2),
    "strided stem": lambda x: F.conv2d(x, create_weights(x, 5, 4, 3, 2), stride=(2, 3), padding=(1, 0)),
    "strided depthwise": lambda x: F.conv2d(x, create_weights(x, 4, 1, 3, 3), stride=2, padding=1, groups=4),
    "strided 1x1": lambda x: F.conv2d(x, create_weights(x, 2, 4, 1, 1), stride=2),
    "convolution 1d": lambda x: F.conv1d(x[0], create_weights(x, 2, 4, 2), stride=2),
    "convolution 3d": lambda x: F.conv3d(x[None], create_weights(x, 2, 1, 2, 2, 2)),
    "transposed convolution": lambda x: F.conv_transpose2d(x, create_weights(x, 4, 2, 3, 3), stride=2),
    "batch norm": lambda x: F.batch_norm(x, create_weights(x, 4), make_positive(create_weights(x, 4)), create_weights(x, 4), create_weights(x, 4)),
    "scales around dense layers": lambda x: F.linear(
        F.linear((x * create_weights(x, 4) + create_weights(x, 4)) * create_weights(x, 4, 1), create_weights(x, 4, 4)).permute(0, 3, 1, 2) * create_weights(x, 4, 1, 1) + create_weights(x, 4),
        create_weights(x, 4, 4), create_weights(x, 4)) * create_weights(x, 4, 1),
    "dropout": lambda x: torch.native_dropout(x, 0.5, False)[0],
}

SMOOTH = {
    **{name: getattr(F, name) for name in ["gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "logsigmoid", "softsign", "tanhshrink", "elu", "celu"]},
    **{name: getattr(torch, name) for name in ["sin", "erf", "atan", "asinh", "square"]},
    **{name: lambda x, name=name: getattr(torch, name)(make_positive(x)) for name in ["log", "sqrt", "rsqrt", "reciprocal"]},
    "exp": lambda x: (x / 10).exp(),
    "cube": lambda x: (x / 10) ** 3,
    "hand-written swish": lambda x: x * x.sigmoid(),
    "hand-written gelu": lambda x: x / 2 * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
    "product": lambda x: x * second_operand(x)[:, :1],
    "quotient": lambda x: x / make_positive(second_operand(x)),
    "power of two operands": lambda x: make_positive(x) ** second_operand(x).tanh(),
    "hypotenuse": lambda x: torch.hypot(make_positive(x), second_operand(x)),
    "fused products": lambda x: x.addcmul(x, second_operand(x)).addcdiv(x, make_positive(second_operand(x))).lerp(x, x.mT.sigmoid()),
    "glu": lambda x: F.glu(x, 1),
    "matrix product": lambda x: x @ second_operand(x) + x[0, 0] @ x[0, 1] + x[0].baddbmm(x[0], x[0]),
    "dot product": lambda x: x[0, 0, 0].dot(x[0, 1, 0]),
    "cross product": lambda x: torch.linalg.cross(x[..., :3], second_operand(x)[..., 1:]),
    "bilinear layer": lambda x: F.bilinear(x[0, 0], x[0, 1], create_weights(x, 2, 4, 4)),
    "dynamic convolution": lambda x: F.conv2d(x, x[0, :2, None, :2, :2].expand(2, 4, 2, 2)),
    "softmax": lambda x: x.softmax(1),
    "masked softmax": lambda x: x.masked_fill(~LOWER, -torch.inf).softmax(-1),
    "log-softmax": lambda x: x.log_softmax(2),
    "logsumexp": lambda x: x.logsumexp((1, 3)) + x.logsumexp(-1, keepdim=True)[..., 0],
    "attention": create_attention_case(),
    "causal attention": create_attention_case(is_causal=True),
    "attention with an empty row": create_attention_case(attn_mask=LOWER.tril(-1)),
    "layer norm": lambda x: F.layer_norm(x, (4, 4), create_weights(x, 4, 4), create_weights(x, 4, 4), 0.1),
    "norm into dense": lambda x: F.linear(F.layer_norm(x, (4,), create_weights(x, 4), create_weights(x, 4).flip(0), 0.1), create_weights(x, 3, 4)),
    "group norm": lambda x: F.group_norm(x, 2, create_weights(x, 4), create_weights(x, 4), 0.1),
    "instance norm": lambda x: F.instance_norm(x, eps=0.1),
    "rms norm": lambda x: F.rms_norm(x, (4,), create_weights(x, 4), 0.1),
    "hand-written rms norm": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    "hand-written layer norm": lambda x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 0.1) ** 0.5,
    "variance": lambda x: x.var((1, 2)) + sum(torch.var_mean(x, 1, correction=0)),
    "deviation": lambda x: (x + create_weights(x, 4)).std(3) + sum(torch.std_mean(x + create_weights(x, 4), (1, 3))),
    "normalise": lambda x: F.normalize(x + create_weights(x, 4, 1, 1), dim=1),
    "distance": lambda x: F.pairwise_distance(x, create_weights(x, 4)),
    "cubic norm": lambda x: torch.linalg.vector_norm(make_positive(x), 3, (2, 3)),
    "lstm": run_lstm,
    "gru": run_gru,
}

KINKED = {
    **{name: getattr(F, name) for name in ["relu", "relu6", "leaky_relu", "selu", "hardswish", "hardsigmoid", "hardtanh", "softshrink", "hardshrink", "rrelu"]},
    **{name: getattr(torch, name) for name in ["abs", "sign", "floor"]},
    "prelu": lambda x: F.prelu(x, create_weights(x, 4)),
    "clamp": lambda x: x.clamp(-0.3, 0.4),
    "floor division": lambda x: x // 2,
    "where": lambda x: torch.where(x > 0, x, x.clamp(max=0).exp() - 1),
    "masked assignment": create_inplace_case(lambda y: y.__setitem__(y < 0, 0.0)),
    "comparison as a factor": lambda x: x * (x > 0.2).to(x.dtype),
    "where on another operand": lambda x: torch.where(second_operand(x) > 0, x, x.mT),
    "comparison of two operands": lambda x: (x > second_operand(x) + 0.01) * x,
    "top-k": lambda x: x.topk(2).values + 2 * x.topk(2, 1, largest=False).values.transpose(1, 3),
    "unsorted top-k": lambda x: x.flatten(2).topk(5, sorted=False).values.mean(2),
    "sort": lambda x: x.sort(1).values + 2 * x.sort(descending=True, stable=True).values,
    "median": lambda x: x.median(2).values + x.median() + x.flatten(2).median(2, keepdim=True).values,
    "k-th value": lambda x: x.kthvalue(3, 1).values,
    "manhattan norm": lambda x: x.norm(1, dim=1),
}

MAXIMA = {
    "pooling 1d": lambda x: F.max_pool1d(x[0], 2, 1),
    "overlapping pooling": lambda x: F.max_pool2d(x, 3, 2, 1),
    "pooling after relu": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "dilated pooling": lambda x: F.max_pool2d(x, 2, 1, dilation=2),
    "ceil mode": lambda x: F.max_pool2d(x, (3, 2), 2, ceil_mode=True),
    "pooling 3d": lambda x: F.max_pool3d(x, 2, 1),
    **{f"adaptive pooling {n}d": lambda x, n=n: getattr(F, f"adaptive_max_pool{n}d")(SHAPED[n](x), 3) for n in (1, 2, 3)},
    "amax and amin": lambda x: x.amax((1, 3)) + 2 * x.amin((1, 2)),
    "max and min": lambda x: x.max(1).values + 2 * x.min(2).values + x.max() - x.min(),
    "aminmax": lambda x: torch.stack(x.aminmax(dim=1)),
    "maximum and minimum": lambda x: torch.maximum(x, second_operand(x)) + 2 * torch.min(x, x.mT),
    "fmax and fmin": lambda x: torch.fmax(x, second_operand(x)[:, :1]) + 2 * torch.fmin(x, create_weights(x, 4)),
    "maximum with a number": lambda x: torch.max(x, torch.tensor(0.0, dtype=torch.float64)),
    "infinity norm": lambda x: x.norm(torch.inf, dim=1),
}
# fmt: on

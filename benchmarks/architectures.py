"""Print the additivity error on each family of image classifier, unmodified, as Markdown.

python -m benchmarks.architectures [torchvision | timm | transformers | peers | a model's name]...

`peers` adds a column for each installed peer.
"""

import copy
import sys
import warnings
from importlib.metadata import version
from importlib.util import find_spec

import timm
import torch
import torchvision
from torch import nn

import deepshap
from benchmarks.speed.peers import run_captum, run_shap, run_tangermeme

TOLERANCE = 1e-3

# The smallest member of each family. A family is one of the library's source modules.
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32
    wide_resnet50_2
""".split()  # noqa: SIM905
TIMM = """
    beit_base_patch16_224 botnet26t_256 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224
    convit_tiny convmixer_1024_20_ks9_p14 convnextv2_atto crossvit_tiny_240 cspresnet50 davit_tiny
    deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformer_l1
    efficientformerv2_s0 efficientvit_b0 efficientvit_m0 eva02_tiny_patch14_224 fasternet_t0
    fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnetv2_100 halonet26t hardcorenas_a hgnetv2_b0
    hiera_tiny_224 hrnet_w18_small inception_next_atto inception_resnet_v2 inception_v3
    inception_v4 lambda_resnet26t legacy_seresnet18 legacy_xception levit_128s mambaout_femto
    gmlp_ti16_224 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs mobilevitv2_050 mvitv2_tiny
    nest_tiny nextvit_small nf_regnet_b0 dm_nfnet_f0 pit_ti_224 poolformer_s12 pvt_v2_b0 rdnet_tiny
    regnety_002 repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnetblur18 resnetv2_50
    resnetv2_50d_evos rexnet_100 selecsls42 sequencer2d_s shvit_s1 skresnet18 starnet_s050
    swiftformer_xs swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 swinv2_tiny_window8_256
    tf_efficientnet_cc_b0_4e tf_mixnet_s tiny_vit_5m_224 tnt_s_patch16_224 tresnet_m twins_svt_small
    vgg11 visformer_tiny vit_relpos_small_patch16_224 vit_tiny_r_s16_p8_224 vitamin_small_224
    volo_d1_224 ese_vovnet19b_dw xception41 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
TRANSFORMERS = {
    "ViT": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
    "ResNet": {},
    "ConvNext": {},
    "Swin": {},
    "Dinov2": {"hidden_size": 192, "num_attention_heads": 3},
}


def create_torchvision_model(name):
    model = torchvision.models.get_model(name, num_classes=10)
    return model, 299 if name == "inception_v3" else 224


def create_timm_model(name):
    model = timm.create_model(name, num_classes=10)
    return model, model.pretrained_cfg["input_size"][-1]


def create_transformers_model(name):
    import transformers

    config = getattr(transformers, f"{name}Config")(num_labels=10, **TRANSFORMERS[name])
    return getattr(transformers, f"{name}ForImageClassification")(config), 224


LIBRARIES = {
    "torchvision": (create_torchvision_model, TORCHVISION),
    "timm": (create_timm_model, TIMM),
    "transformers": (create_transformers_model, list(TRANSFORMERS)),
}


@torch.no_grad()
def activate_random_weights(model, batch):
    """Replace zero-initialised weights, which disable branches, and set BatchNorm statistics."""
    for name, weight in model.named_parameters():
        if weight.abs().max() < 1e-3:
            if weight.squeeze().ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif name.endswith("bias"):
                weight.normal_(0, 0.05)
            else:
                weight.uniform_(0.2, 0.5)
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    if norms:
        model(batch)
    for norm in norms:
        norm.running_var += 0.1 * norm.running_var.mean()  # 3 rows give variances near 0
    return model.eval()


def build_case(library, name):
    """Return a model with random weights, one input and two references."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model, size = LIBRARIES[library][0](name)
    coarse = torch.randn(3, 3, 8, 8) + torch.randn(3, 3, 1, 1)
    images = nn.functional.interpolate(coarse, size, mode="bicubic")
    images += 0.3 * torch.randn_like(images)
    return activate_random_weights(model, images), images[:1], images[1:]


def compute_additivity_error(compute_values, model, inputs, references):
    """Return the relative additivity error for the class whose score changes most."""
    with torch.no_grad():
        result = model(torch.cat([inputs, references]))
    scores = getattr(result, "logits", result)
    change = scores[0] - scores[1:].mean(0)
    target = int(change.abs().argmax())
    values = torch.as_tensor(compute_values(model, inputs, references, target))
    return abs(float(values.double().sum()) / float(change[target]) - 1)


def compute_deepshap_values(model, inputs, references, target):
    return deepshap.DeepExplainer(model, references)(inputs, targets=target).values


def compute_tangermeme_values(model, inputs, references, target):
    """Convert tangermeme's raw outputs, which are one multiplier map per reference, to values."""
    multipliers = run_tangermeme(model, inputs, references, target).view_as(references)
    return (multipliers * (inputs - references)).mean(0)


PEERS = {"shap": run_shap, "captum": run_captum, "tangermeme": compute_tangermeme_values}


def format_result(compute_values, model, inputs, references):
    """Return one table cell. Each method gets copies, because peers leave hooks on the model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            error = compute_additivity_error(
                compute_values, copy.deepcopy(model), inputs.clone(), references.clone()
            )
    except deepshap.UnsupportedModelError as refusal:
        return f"refused: {refusal}"
    except Exception as exception:
        if compute_values is compute_deepshap_values:
            raise
        return f"raises {type(exception).__name__}: {' '.join(str(exception).split()):.50}"
    return f"{error:.0e}" if error < TOLERANCE else f"**error {error:.1%}**"


def main(selection):
    methods = {"deepshap": compute_deepshap_values}
    if "peers" in selection:
        methods |= {f"{name} {version(name)}": PEERS[name] for name in filter(find_spec, PEERS)}
    print(f"| Library | Model | {' | '.join(methods)} |\n|{'---|' * (2 + len(methods))}")
    for library, (_, names) in LIBRARIES.items():
        for name in names:
            if library in selection or name in selection:
                case = build_case(library, name)
                cells = [format_result(method, *case) for method in methods.values()]
                print(f"| {library} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(LIBRARIES))

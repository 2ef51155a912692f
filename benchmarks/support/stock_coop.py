"""CoOp's procedure as a baseline: encode every batch, all 77 text positions, fp32.

It excludes reading the images, start-up and testing, all of which favors the baseline.
"""

import resource
from collections.abc import Sequence
from statistics import median

import open_clip
import torch
import torch.nn.functional as F
from torch import nn

from support.runner import Cost, time_call

BATCH_SIZE, CONTEXT_LENGTH, EPOCHS = 32, 16, 200


def measure_step(classnames: Sequence[str], is_conditional: bool = False) -> Cost:
    """Return the median time of three training steps after a warm-up, and the peak memory.

    `is_conditional` selects CoCoOp: one image, whose feature shifts a context of four vectors.
    """
    batch_size, length = (1, 4) if is_conditional else (BATCH_SIZE, CONTEXT_LENGTH)
    clip = open_clip.create_model("ViT-B-16-quickgelu", pretrained="openai")
    clip.eval().requires_grad_(False)
    tokens = open_clip.tokenize([f"{'X ' * length}{name}." for name in classnames])
    prefix, _, suffix = clip.token_embedding(tokens).tensor_split([1, 1 + length], 1)
    context = (0.02 * torch.randn(length, 512)).requires_grad_()
    meta_net = nn.Sequential(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 512))
    optimizer = torch.optim.SGD([context, *meta_net.parameters()], 0.002, 0.9, weight_decay=5e-4)
    images, labels = torch.randn(batch_size, 3, 224, 224), torch.randint(len(tokens), (batch_size,))

    def run_step() -> None:
        image_features = clip.encode_image(images, normalize=True)
        learned = context + meta_net(image_features) if is_conditional else context
        x = torch.cat([prefix, learned.expand(len(tokens), -1, -1), suffix], 1)
        x = clip.transformer(x + clip.positional_embedding, attn_mask=clip.attn_mask)
        text = clip.ln_final(x)[torch.arange(len(x)), tokens.argmax(1)] @ clip.text_projection
        logits = clip.logit_scale.exp() * image_features @ F.normalize(text, dim=-1).T
        optimizer.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimizer.step()

    run_step()
    seconds = median(time_call(run_step) for _ in range(3))
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)

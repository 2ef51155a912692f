"""Synthetic CoOp-format logs."""

EPOCH = "epoch [{}/{}] batch [5/5] time 0.1 (0.1) loss 1.0 (1.0) acc 50.0 (50.0) lr 1e-3 eta 0:01\n"


def make_header(
    output_dir="out/seed1",
    seed=1,
    trainer="CoOp",
    dataset="Caltech101",
    shots=16,
    classes="all",
    epochs=2,
    model_dir=None,
    load_epoch=None,
    views=4,
    template="",
    n_ctx=16,
    flags="",
    revision=None,
    source=None,
    config_revision=None,
):
    """Return a log up to its first epoch. Without `revision` it is in the format of 3fd1053."""
    revision_key = "" if config_revision is None else f"  REVISION: {config_revision}\n"
    revision_line = "" if revision is None else f"Method revision: {revision}\n"
    source_line = "" if source is None else f"Method source: {source}\n"
    return f"""***************
** Arguments **
***************
eval_only: {model_dir is not None}
load_epoch: {load_epoch}
model_dir: {model_dir or ""}
output_dir: {output_dir}
seed: {seed}
{flags}************
** Config **
************
APTUNE:
{revision_key}  TEMPLATE: {template}
  VIEWS: {views}
DATASET:
  NAME: {dataset}
  NUM_SHOTS: {shots}
  ROOT: /data{seed}
  SUBSAMPLE_CLASSES: {classes}
MODEL:
  BACKBONE:
    NAME: ViT-B/16
OPTIM:
  MAX_EPOCH: {epochs}
OUTPUT_DIR: {output_dir}
SEED: {seed}
TRAINER:
  COOP:
    N_CTX: {n_ctx}
  NAME: {trainer}
USE_CUDA: True
Collecting env info ...
# test     1,000
{revision_line}{source_line}"""


def make_result(accuracy, split="test", total=1000):
    return (
        f"Evaluate on the *{split}* set\n=> result\n* total: {total:,}\n"
        f"* correct: {round(accuracy * total / 100):,}\n* accuracy: {accuracy}%\n"
    )


def make_log(accuracy, **settings):
    """Return a finished run's log. If `accuracy` is None, the run stops in its first epoch."""
    if settings.get("model_dir") is not None:
        return make_header(**settings) + make_result(accuracy)
    start = make_header(**settings) + EPOCH.format(1, 2)
    if accuracy is None:
        return start
    return start + EPOCH.format(2, 2) + "Finish training\n" + make_result(accuracy)

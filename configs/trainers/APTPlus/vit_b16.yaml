# For APTPlus and GDA, which have no schedule. random_flip adds each shot's mirror image.
DATALOADER:
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  INTERPOLATION: "bicubic"
  TRANSFORMS: ["random_flip", "normalize"]

MODEL:
  BACKBONE:
    NAME: "ViT-B/16"

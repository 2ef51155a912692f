DATASET:
  NAME: "OxfordPets"

DATASET:
  NAME: "ImageNetA"

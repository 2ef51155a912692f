"""Dataset readers and CoOp's few-shot sampler. None of them is registered in a host."""
